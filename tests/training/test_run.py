"""The temporary folder of a run that was given no `out`."""

from torch import distributed as dist

from jagrec.comm.communicator import Communicator
from jagrec.training.run import Run, run_in
from tests import ranks


@ranks.on_ranks(2)
def test_a_temporary_run_lasts_until_every_rank_has_dropped_it():
    def train(path):
        path.mkdir(exist_ok=True)
        dist.barrier()
        return Run(path, {}, {})

    for first in 0, 1:
        run = run_in(None, train, Communicator(None), resume=False)
        path = run.path
        if ranks.rank() == first:
            run = None
        dist.barrier()
        assert ranks.gather(path.exists()) == [True, True]
        run = None
        dist.barrier()
        assert not path.parent.exists()
