"""Seeded random collections and batches. test_hazards.py runs these under bounds checking too."""

import copy
import random

import numpy as np
import pytest
import torch

import jagrec
from jagrec import DataType, KeyedJaggedTensor, PoolingType
from jagrec.kernels.cpu import summing, threads
from tests.kinds import FLOATS, build, table
from tests.oracle import OPTIMIZERS, descend, flat_output, random_batch, tables_of


@pytest.fixture(autouse=True)
def _threads_even_for_small_batches(monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_WORKER", 1)


def quick_and_extended(quick, others):
    """Parameters, of which `make test` runs only the quick ones."""
    marked = [pytest.param(one, marks=pytest.mark.extended) for one in others if one not in quick]
    return [*quick, *marked]


def random_case(seed, data_types=(DataType.FP32,)):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    suffix = choose(["", "", "-sequence"])
    configs = [
        table(
            suffix,
            choose([1, 2, 17, 300, 20_000]),
            choose([3, 19]),
            f"t{i}",
            choose([["a"], ["b"], ["c", "a"], ["d", "b", "e"]]),
            data_type=choose(data_types),
            **({} if suffix else {"pooling": choose([PoolingType.SUM, PoolingType.MEAN])}),
        )
        for i in range(choose([1, 1, 2, 9]))
    ]
    optimizer = OPTIMIZERS[choose(["sgd", "rowwise", "adagrad-options"])]
    arguments = {} if suffix else {"is_weighted": choose([False, True])}
    shapes = [(choose([0, 1, 7, 200]), choose([0, 1, 3, 40])) for _ in range(4)]
    batches = [random_batch(configs, *s, True, choose([torch.int32, torch.int64])) for s in shapes]
    return suffix, configs, optimizer, arguments, batches


def train(module, batches):
    """Returns outputs, gradients of per-id weights, tables and optimizer state."""
    seen = []
    for group in batches[:1], batches[1:2], batches[2:]:
        weights = [features.weights().requires_grad_() for features in group]
        output = torch.cat([flat_output(module(features)) for features in group])
        descend(output)
        module.fused_optimizer().step()
        seen += [output.detach(), *(w.grad for w in weights if w.grad is not None)]
        for w in weights:
            w.grad = None
    return seen, tables_of(module), module.fused_optimizer().state_dict()["state"]


@pytest.mark.parametrize("seed", quick_and_extended(range(15), range(60)))
def test_numba_matches_the_reference(seed):
    suffix, configs, optimizer, arguments, batches = random_case(seed)
    torch.set_num_threads(1 + seed % 4)
    fast, plain = (
        build(k + suffix, configs, *optimizer, **arguments) for k in ("numba", "reference")
    )
    plain.load_state_dict(fast.state_dict())
    jagrec.defer_updates(fast, seed % 5 == 0)
    # Sums of thousands of float32 terms are taken in another order.
    torch.testing.assert_close(train(fast, batches), train(plain, batches), atol=3e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", quick_and_extended([100, 101], range(100, 130)))
def test_results_are_bit_identical_for_any_number_of_threads(seed):
    suffix, configs, optimizer, arguments, batches = random_case(seed, FLOATS)
    module, results = build("numba" + suffix, configs, *optimizer, **arguments), []
    for count in 1, 2, 3, 8:
        torch.set_num_threads(count)
        results.append(train(copy.deepcopy(module), batches))
    torch.testing.assert_close(results[1:], results[:1] * 3, atol=0, rtol=0)


@pytest.mark.parametrize("spacing", [1, 13, 50])
@pytest.mark.parametrize("count", [1, 3])
def test_each_rows_gradients_are_summed_in_batch_order_however_many_rows_are_hot(count, spacing):
    """On one thread, more rows have three uses than the buffer for their sums holds."""
    torch.set_num_threads(count)
    rows, bags = 12_000 * spacing, 3000
    config = table("", rows, 19, "t", init_fn=torch.nn.init.zeros_)
    module = build("numba", [config], torch.optim.SGD, {"lr": 1.0})
    ids = (12_000 * torch.rand(20 * bags) ** 1.5).long() * spacing
    features = KeyedJaggedTensor(["t"], ids, lengths=torch.full([bags], 20))
    module(features).values().backward(gradient := torch.randn(bags, 19))
    expected = np.zeros((rows, 19), np.float32)
    np.subtract.at(expected, ids.numpy(), gradient.repeat_interleave(20, 0).numpy())
    assert (ids.bincount() > 2).sum() > summing.SUMS // 19
    assert np.array_equal(module.table_weights()[0].detach(), expected)


@pytest.mark.parametrize("seed", quick_and_extended(range(200, 260), range(200, 400)))
def test_a_corrupted_batch_is_refused_or_means_what_it_means_to_the_reference(seed):
    suffix, configs, optimizer, arguments, _ = random_case(seed)
    choose = random.Random(seed).choice
    good = random_batch(configs, 5, 3, True, choose([torch.int32, torch.int64]))
    parts = {"values": good.values(), "weights": good.weights()}
    both = {"lengths": good.lengths(), "offsets": good.offsets()}
    parts |= {name: both[name] for name in choose([["lengths"], ["offsets"], list(both)])}
    for _ in range(choose([1, 1, 2])):
        name = choose([name for name in parts if len(parts[name])])
        tensor, limits = parts[name].clone(), torch.iinfo(good.values().dtype)
        if choose([True, False, False, False]):
            parts[name] = choose([tensor[1:], tensor[:0], tensor.repeat(2)])
        elif name != "weights":
            wrong = choose([-1, 0, 1, 2, 17, 300, 20_000, limits.max, limits.min])
            parts[name] = tensor.index_fill(0, torch.randint(len(tensor), (1,)), wrong)

    outcomes = []
    for kind in "numba", "reference":
        torch.manual_seed(seed)
        skip = "skip" if seed % 3 == 0 else "raise"
        module = build(kind + suffix, configs, *optimizer, out_of_range=skip, **arguments)
        try:
            descend(flat_output(module(KeyedJaggedTensor(good.keys(), **parts))))
            outcomes.append(("trained", tables_of(module)))
        except (ValueError, IndexError) as error:
            outcomes.append((str(error), tables_of(module)))
    assert outcomes[0][0] == outcomes[1][0]
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dim", quick_and_extended([1], [16, 31, 1023]))
def test_any_dimension(dim):
    """31 has a vector of every width, and 1,023 is more than the registers hold."""
    configs = [table("", 5, dim, "tiny"), table("", 500, dim, "large", pooling=PoolingType.MEAN)]
    batches = [random_batch(configs, 9, weighted=True) for _ in range(4)]
    fast, plain = (build(k, configs, *OPTIMIZERS["rowwise"]) for k in ("numba", "reference"))
    plain.load_state_dict(fast.state_dict())
    torch.testing.assert_close(train(fast, batches), train(plain, batches), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", quick_and_extended(["partial-adam"], ["amsgrad"]))
def test_state_of_a_table_large_enough_for_its_own_prefetching(name):
    configs = [table("", 450_000, 19, "t")]
    batches = [random_batch(configs, 100, weighted=True) for _ in range(4)]
    fast, plain = (build(k, configs, *OPTIMIZERS[name]) for k in ("numba", "reference"))
    plain.load_state_dict(fast.state_dict())
    torch.testing.assert_close(train(fast, batches), train(plain, batches))
