"""The trainer's dense optimizers, against PyTorch's classes."""

import pytest
import torch

from jagrec.training.config import TrainConfig
from jagrec.training.optimizers import dense_optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad"])
def test_they_step_as_pytorchs_do_and_have_its_state(name, dtype):
    torch.set_num_threads(2)
    ours = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((), 19, (300, 401))]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    optimizer = dense_optimizer(TrainConfig(optimizer=name.lower(), lr=0.1), ours)
    oracle = getattr(torch.optim, name)(theirs, 0.1, **({} if name == "SGD" else {"eps": 1e-8}))
    for step in range(6):
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if i == step else torch.randn_like(a)
        optimizer.step()
        oracle.step()
    assert type(optimizer).__name__ == name
    torch.testing.assert_close(ours, theirs)
    states = [optimizer.state[p] for p in ours], [oracle.state[p] for p in theirs]
    torch.testing.assert_close(*states)
