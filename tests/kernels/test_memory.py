import numpy as np
import pytest
import torch

import jagrec
from jagrec.kernels.memory import Recycler
from tests.commands import python
from tests.kinds import build, table
from tests.systems import needs_linux


def test_a_buffer_is_reused_only_when_nothing_refers_to_it():
    recycler, shape = Recycler(), (300, 300)
    first = recycler.empty(shape, np.float32)
    address, view = first.data_ptr(), first[3:].detach().numpy()
    del first
    second = recycler.empty(shape, np.float32)
    assert second.data_ptr() != address
    del view
    assert recycler.empty(shape, np.float32).data_ptr() == address


def test_a_buffer_outlives_its_recycler():
    tensor = Recycler().empty((1000, 1000), np.float32)
    assert tensor.fill_(2).sum() == 2e6


def test_each_table_has_a_storage_of_its_own():
    module = build("numba", [table("", 10, 3, "a"), table("", 7, 3, "b")])
    assert [weight.untyped_storage().nbytes() for weight in module.parameters()] == [120, 84]


def test_a_table_that_cannot_be_allocated_raises():
    with pytest.raises(MemoryError, match="GiB"):
        jagrec.FusedEmbeddingBagCollection([table("", 2**50, 16, "t")], torch.optim.SGD, {})


@pytest.mark.extended
@needs_linux("figures of memory")
def test_the_memory_of_a_step_does_not_grow_with_the_table():
    code = """
        import resource, jagrec
        from tests.kinds import build, table
        from tests.oracle import descend, random_batch

        for rows in 100, 400_000, 4_000_000:
            configs = [table("", rows, 19, "t")]
            module = build("numba", configs, jagrec.RowWiseAdagrad)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            for step in range(10):
                jagrec.defer_updates(module, step >= 5)
                descend(module(random_batch(configs, 500)).values())
                module.fused_optimizer().step()
                module.fused_optimizer().zero_grad()
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    _, small, large = map(int, python(code).out.split())
    assert max(small, large) < 12_000  # KiB, beside tables of 30,000 and 300,000.
