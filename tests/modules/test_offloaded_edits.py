"""Whatever edits an offloaded table changes it as it would a tensor in memory, or raises."""

import copy
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from jagrec.tables import sharded
from jagrec.tables.offload.scratch import ScratchFile
from tests.modules.test_offloaded import MANAGED, cached, pair, steps
from tests.oracle import batch
from tests.systems import needs_unix

ROWS = torch.tensor([4, 49, 4, 9])


def ramp(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel()).view(shape)


def stepped(kind, **options):
    def edit(weight):
        parameter = nn.Parameter(weight)
        optimizer = kind([parameter], lr=0.1, weight_decay=0.1, **options)
        for _ in range(2):
            parameter.grad = ramp(50, 19)
            optimizer.step()

    return edit


EDITS = {
    "foreach scalar": lambda w: torch._foreach_mul_([torch.ones(2), w], 0.5),
    "foreach scalars": lambda w: torch._foreach_add_([w[:20], w[20:]], [1.0, 2.0]),
    "foreach tensor": lambda w: torch._foreach_mul_([w], torch.tensor(3.0)),
    "foreach lists": lambda w: torch._foreach_add_([w], [ramp(50, 19)], alpha=2),
    "foreach tensor of scalars": lambda w: torch._foreach_addcmul_(
        [w[0], w[1:]], [ramp(19)] * 2, [ramp(19), ramp(49, 19)], torch.tensor([2.0, 3.0])
    ),
    "foreach copy": lambda w: torch._foreach_copy_([w], [ramp(50, 19)]),
    "foreach zero": lambda w: torch._foreach_zero_([w]),
    "out": lambda w: torch.mul(w, 2, out=w),
    "out of a product": lambda w: torch.mm(ramp(5, 2), ramp(2, 19), out=w[10:15]),
    "one of two outs": lambda w: torch.max(ramp(50, 2), 1, out=(w[:, 3], torch.zeros(50).long())),
    "rows into out": lambda w: torch.index_select(w, 0, ROWS, out=w.new_empty(4, 19)),
    "index_add_": lambda w: w.index_add_(0, ROWS, ramp(4, 19), alpha=2),
    "index_put_ adding": lambda w: w.index_put_((ROWS,), ramp(4, 19), accumulate=True),
    "elements": lambda w: w.index_put_((ROWS[1:], torch.tensor([0, 5, 18])), ramp(3)),
    "columns": lambda w: w.__setitem__((slice(None), [1, 7]), 3.0),
    "mask": lambda w: w.__setitem__(w > 0, 1.0),
    "scatter_": lambda w: w.scatter_(1, torch.zeros(50, 1).long(), 7.0),
    "cumsum_": lambda w: w.cumsum_(0),
    "max_norm": lambda w: nn.functional.embedding(ROWS, w, max_norm=0.01),
    "data": lambda w: setattr(w, "data", w.data.copy_(ramp(50, 19))),
    "shallow copy": lambda w: copy.copy(w).add_(1),
    "eye_": nn.init.eye_,
    "orthogonal_": nn.init.orthogonal_,
    "sparse_": lambda w: nn.init.sparse_(w[:, :1], 1.0),
    "SGD": stepped(torch.optim.SGD, momentum=0.5),
    "foreach Adam": stepped(torch.optim.Adam, foreach=True),
    "fused Adam": stepped(torch.optim.Adam, fused=True),
}


@pytest.fixture(params=[MANAGED, cached()], ids=["file", "cache"])
def modules(request, monkeypatch):
    """Offloaded, and in memory. Edits take several blocks."""
    monkeypatch.setattr(sharded, "_BLOCK_BYTES", 1000)
    modules = pair(request.param)
    steps(modules, 1)
    return modules


def weights_of(modules):
    return [module.embedding_bags["b"].weight.data for module in modules]


def test_edits_reach_the_table(modules):
    every_row = batch({"a": [[]] * 50, "b": [[row] for row in range(50)], "c": [[]] * 50})
    for name, edit in EDITS.items():
        results = []
        for weight in weights_of(modules):
            weight.copy_(ramp(50, 19).sin() - 0.7)
            torch.manual_seed(0)
            result = edit(weight)
            results.append(result.clone() if isinstance(result, torch.Tensor) else None)
        found, expected = modules[0](every_row)["b"], weights_of(modules)[1]
        torch.testing.assert_close([found, results[0]], [expected, results[1]], msg=name)


def test_operands_that_overlap_the_target_are_read_before_it_changes(modules):
    weight, expected = weights_of(modules)
    weight.sub_(weight[0])
    weight[1:].copy_(weight[:-1])
    expected = expected - expected[0]
    torch.testing.assert_close(weight.clone(), torch.cat([expected[:1], expected[:-1]]))


@pytest.mark.parametrize("init", [nn.init.trunc_normal_, nn.init.xavier_uniform_, nn.init.normal_])
def test_random_initial_values_reach_every_row(modules, init):
    weights = weights_of(modules)
    for weight in weights:
        init(weight.fill_(100))
    assert weights[0].max() < 10
    assert float(weights[0].std()) == pytest.approx(float(weights[1].std()), rel=0.2)


def test_a_moving_average_follows_the_table(modules):
    average = swa_utils.get_ema_multi_avg_fn(0.75)
    averages = [swa_utils.AveragedModel(module, multi_avg_fn=average) for module in modules]
    for _ in range(3):
        steps(modules, 1)
        for averaged, module in zip(averages, modules, strict=True):
            averaged.update_parameters(module)
    torch.testing.assert_close(*(averaged.state_dict() for averaged in averages))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_cannot_reach_the_table_raises_and_changes_nothing(modules):
    weight, expected = weights_of(modules)
    for refused in [
        *(weight.numpy, weight.t_, weight.share_memory_, weight.unbind, weight.__dlpack__),
        lambda: np.asarray(weight),
        lambda: weight.view(-1),
        lambda: weight.unsafe_chunk(2),
        lambda: weight.resize_(3, 3),
        lambda: torch.empty(0).set_(weight),
        lambda: torch.ones(3, 3, out=weight),
        lambda: setattr(weight, "data", torch.ones(1, 19)),
    ]:
        with pytest.raises((TypeError, ValueError), match="offloaded"):
            refused()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy(force=True)[0] = 1
    torch.testing.assert_close(weight.clone(), expected, atol=0, rtol=0)


def test_no_threads_edit_is_lost(modules):
    weight = weights_of(modules)[0].zero_()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda column: weight[:, column % 2].add_(1), range(40)))
    assert weight[:, :3].tolist() == [[20, 20, 0]] * 50


@needs_unix("permissions and fork")
def test_only_the_user_can_open_the_files(tmp_path):
    umask = os.umask(0)
    try:
        scratch = ScratchFile(str(tmp_path), 100)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(os.fstat(scratch._file.fileno()).st_mode) == 0o600
    assert not list(tmp_path.iterdir())
