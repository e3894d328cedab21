import numpy as np
import pytest
import torch

import jagrec
from jagrec import DataType
from jagrec.kernels import rng
from jagrec.kernels.cpu import rng as cpu_rng
from jagrec.kernels.interface import Fill
from tests.kinds import build, table
from tests.oracle import batch, tables_of


def test_initial_values_depend_only_on_key_row_and_column():
    whole, part = torch.empty(500, 19), torch.empty(100, 7)
    cpu_rng.fill_rows([Fill(whole, (2**33, 7), 2**33 + np.arange(500), -12345, -0.3, 0.1)])
    rng.fill_uniform(part, -12345, 2**33 + 200 + torch.arange(len(part)), 7, -0.3, 0.1)
    assert torch.equal(part, whole[200:300, :7])


@pytest.mark.parametrize("rows", [5_000, 100_000])
def test_initial_values_are_uniform_and_independent(rows):
    configs = [table("", rows, 16, name) for name in "ab"]
    a, b = (w * rows**0.5 for w in tables_of(jagrec.EmbeddingBagCollection(configs)).values())
    counts = torch.histc(a, 10, -1.000001, 1.000001)
    assert counts.sum() == a.numel()
    torch.testing.assert_close(counts / a.numel(), torch.full((10,), 0.1), atol=0.005, rtol=0)
    correlations = torch.cat([a[1:], a[:-1], b[1:]], 1).T.corrcoef() - torch.eye(48)
    assert correlations.abs().max() < 5 / rows**0.5


@pytest.mark.parametrize("data_type", [DataType.FP16, DataType.BF16])
def test_both_back_ends_round_to_the_same_bits(data_type):
    changes = torch.randn(300, 19) * 10 ** torch.randint(-9, 5, (300, 19)).float()
    changes[0, :4] = torch.tensor([float("nan"), float("inf"), -1e38, 0])
    config = table("", 300, 19, "t", data_type=data_type, init_fn=torch.nn.init.zeros_)
    results = []
    for kind in "numba", "reference":
        module = build(kind, [config], options={"lr": 1})
        module(batch({"t": [[row] for row in range(300)]})).values().backward(-changes)
        results.append(tables_of(module)["t"])
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)
    limits = torch.finfo(results[0].dtype)
    torch.testing.assert_close(results[0][1:].float(), changes[1:], rtol=limits.eps, atol=2**-24)
