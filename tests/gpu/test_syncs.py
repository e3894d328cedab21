"""PyTorch's own detector of waits, on a real GPU. test_waits.py has the pretend device's counts."""

import pytest
import torch

from tests.gpu.test_waits import fused, learn, tables
from tests.kinds import HAS_GPU, TRITON_DEVICE
from tests.oracle import random_batch


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
def test_a_steady_step_does_not_wait():
    module, features = fused(tables(26), "adam"), random_batch(tables(26), 64).to(TRITON_DEVICE)
    for _ in range(2):
        learn(module, features)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(2 * 10**9)  # About a second, within which the host queues a whole step.
        learn(module, features)
        assert not torch.cuda.current_stream().query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
