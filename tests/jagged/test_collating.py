"""A DataLoader with no collate_fn joins samples into one batch, in their order."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from jagrec import Batch, JaggedTensor, KeyedTensor
from tests.jagged.test_containers import contents, lists
from tests.oracle import batch

BAGS = {"a": [[2**60 + 1, 2], [], [7]], "b": [[3], [4], []]}


def sample(i):
    return batch({key: bags[i : i + 1] for key, bags in BAGS.items()})


def test_sparse_features_join_wherever_they_are_in_a_sample():
    samples = [{"features": sample(i), "pair": (sample(i)["a"], i)} for i in range(3)]
    (found,) = DataLoader(samples, batch_size=3)
    assert contents(found["features"]) == BAGS
    assert (lists(found["pair"][0]), found["pair"][1].tolist()) == (BAGS["a"], [0, 1, 2])


def test_an_empty_list_does_not_make_floats_of_the_other_samples_ids():
    rows = [JaggedTensor.from_dense([torch.tensor(bag)]) for bag in BAGS["a"]]
    assert lists(default_collate(rows)) == BAGS["a"]


def test_keyed_tensors_join_with_or_without_a_batch_dimension():
    values = torch.arange(9.0).view(3, 3)
    for parts, key_dim in (values.split([1, 2]), 1), (values.unbind(), 0):
        joined = default_collate([KeyedTensor(["x", "y"], [1, 2], v, key_dim) for v in parts])
        torch.testing.assert_close(joined.to_dict(), {"x": values[:, :1], "y": values[:, 1:]})


@pytest.mark.parametrize("width", [1, 2])
def test_batches_join_with_or_without_a_batch_dimension(width):
    dense, labels = torch.randn(3, width), torch.arange(3.0)
    for at in lambda i: i, lambda i: slice(i, i + 1):
        samples = [Batch(dense[at(i)], sample(i), labels[at(i)]) for i in range(3)]
        joined = default_collate([default_collate(samples[:2]), default_collate(samples[2:])])
        assert (contents(joined.sparse_features), joined.weights) == (BAGS, None)
        torch.testing.assert_close([joined.dense_features, joined.labels], [dense, labels])


def test_samples_that_do_not_belong_together_are_refused():
    one, two = torch.ones(1), torch.ones(2)
    for samples, message in [
        ([sample(0), batch({"a": [[1]]})], "Give each all of them"),
        ([JaggedTensor(one, lengths=torch.tensor([n])) for n in (0, 2)], "sum to 0"),
        ([KeyedTensor([key], [1], one, 0) for key in "xy"], "collate_fn"),
        ([Batch(one, sample(0), one, one), Batch(one, sample(1), one)], "have weights"),
        ([Batch(two, batch(BAGS), two)] * 2, "of 3 samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            default_collate(samples)
