import pytest
import torch

import jagrec
from jagrec import KeyedJaggedTensor, PoolingType
from tests.commands import python
from tests.kinds import table
from tests.oracle import batch, flat_output, random_batch


def pooled(**options):
    configs = [
        table("plain", 9, 4, "t", ["a", "b"]),
        table("plain", 9, 4, "u", ["a"], pooling=PoolingType.MEAN),
    ]
    return configs, jagrec.EmbeddingBagCollection(configs, **options)


def sequence():
    configs = [table("sequence", 9, 4, "t", ["a", "b"]), table("sequence", 9, 2, "u", ["a"])]
    return configs, jagrec.EmbeddingCollection(configs, need_indices=True)


@pytest.mark.parametrize("make", [pooled, lambda: pooled(is_weighted=True), sequence])
def test_plain_collections_script_without_tracing(make):
    configs, module = make()
    scripted = torch.jit.script(module)
    for samples in 3, 0, 8:
        features = random_batch(configs, samples, weighted=True)
        assert list(scripted(features).keys()) == ["a@t", "b", "a@u"]
        torch.testing.assert_close(flat_output(scripted(features)), flat_output(module(features)))


def test_a_scripted_collection_still_validates_or_counts():
    bad = batch({"a": [[1]], "b": [[9]]})
    with pytest.raises(torch.jit.Error, match="'b' has id 9 in sample 0"):
        torch.jit.script(pooled()[1])(bad)
    lenient = torch.jit.script(pooled(out_of_range="skip")[1])
    lenient(bad)
    assert lenient.skipped_ids() == {"a@t": 0, "b": 1, "a@u": 0}


class Served(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = jagrec.DLRM(pooled()[1], 2, [4], [5, 1])

    def forward(self, dense: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor):
        return self.model(dense, KeyedJaggedTensor(["a", "b"], ids, lengths=lengths))


@pytest.mark.extended
def test_a_scripted_dlrm_runs_in_a_process_without_jagrec(tmp_path):
    model, inputs = Served(), (torch.randn(2, 2), torch.arange(5), torch.tensor([2, 0, 1, 2]))
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.save((inputs, model(*inputs)), tmp_path / "example.pt")
    code = """
        import sys, torch
        inputs, expected = torch.load(sys.argv[1] + "/example.pt")
        print(torch.allclose(torch.jit.load(sys.argv[1] + "/model.pt")(*inputs), expected))
        print("jagrec" in sys.modules)
    """
    assert python(code, tmp_path).out.split() == ["True", "False"]


def test_a_table_name_that_torchscript_cannot_take_is_named():
    with pytest.raises(ValueError, match="table 'items'"):
        torch.jit.script(jagrec.EmbeddingBagCollection([table("plain", 3, 2, "items")]))
