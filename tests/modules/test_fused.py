"""A fused collection as a PyTorch module, and within autograd."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jagrec
from tests.kinds import FUSED, build, table
from tests.oracle import Oracle, batch, copy_of_tables, descend, random_batch, tables_of

CONFIGS = [table("pooled", 12, 3, "t", ["a", "b"]), table("pooled", 30, 10, "u")]
ADAM = (torch.optim.Adam, {"lr": 0.1})


def step(module, features):
    descend(module(features).values())


def assert_same_tables(module, expected):
    torch.testing.assert_close(tables_of(module), expected, atol=0, rtol=0)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_state_dicts(module, **how):
    fresh = build("numba", CONFIGS, *ADAM, device="meta" if how else "cpu")
    fresh.load_state_dict(copy.deepcopy(module.state_dict()), **how)
    fresh.fused_optimizer().load_state_dict(module.fused_optimizer().state_dict())
    return fresh


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        saved_and_loaded,
        through_state_dicts,
        lambda module: through_state_dicts(module, assign=True),
        lambda module: copy.deepcopy(module).double().float().share_memory(),
    ],
)
def test_a_copy_is_independent_and_takes_the_same_next_step(duplicate):
    module = build("numba", CONFIGS, *ADAM)
    torch.optim.lr_scheduler.StepLR(module.fused_optimizer(), 1)
    step(module, random_batch(CONFIGS, 5))
    twin, before, features = duplicate(module), copy_of_tables(module), random_batch(CONFIGS, 5)
    step(twin, features)
    assert_same_tables(module, before)
    step(module, features)
    assert_same_tables(module, tables_of(twin))
    twin.fused_optimizer().param_groups[0]["lr"] = 0
    step(twin, features)
    assert_same_tables(module, tables_of(twin))


@pytest.mark.parametrize(
    "disturb",
    [
        lambda bag: setattr(bag, "weight", nn.Parameter(bag.weight.detach().clone())),
        lambda bag: setattr(bag.weight, "data", bag.weight.data.clone()),
        lambda bag: setattr(bag.weight, "data", bag.weight.data.T.contiguous().T),
        lambda bag: bag.share_memory(),
    ],
)
def test_kernels_follow_weights_that_move_even_before_the_backward_pass(disturb):
    module = build("numba", CONFIGS, *ADAM)
    oracle = Oracle(CONFIGS, module, *ADAM)
    for _ in range(2):
        features = random_batch(CONFIGS, 5)
        output = module(features).values()
        disturb(module.embedding_bags["t"])
        next(iter(module.fused_optimizer().state.values()))["exp_avg"].share_memory_()
        descend(output)
        descend(oracle(features))
        oracle.step()
    oracle.assert_matches(module)


def test_weights_of_another_shape_are_refused():
    module = build("numba", CONFIGS)
    module.embedding_bags["t"].weight.data = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"'t' has weights of shape \[2, 3\]"):
        module(random_batch(CONFIGS, 5))


def test_half_and_double_models_train_and_the_slow_one_says_so():
    module = build("auto", CONFIGS, *ADAM).to(torch.bfloat16)
    step(module, random_batch(CONFIGS, 5))
    assert module.kernel_backend() == "numba"
    before = copy_of_tables(module.double())
    with pytest.warns(jagrec.PerformanceWarning, match="reference back end"):
        step(module, random_batch(CONFIGS, 5))
    assert module.kernel_backend() == "reference"
    assert not torch.equal(tables_of(module)["t"], before["t"])


def test_a_meta_collection_runs_once_it_has_memory():
    module = build("numba", CONFIGS, *ADAM, device="meta")
    with pytest.raises(ValueError, match="meta device"):
        module(random_batch(CONFIGS, 2))
    module.to_empty(device="cpu").reset_parameters()
    step(module, random_batch(CONFIGS, 2))
    assert all(state["step"] == 1 for state in module.fused_optimizer().state.values())


@pytest.mark.parametrize("kind", FUSED)
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.sum(),
        lambda x: (x.sum(0) * torch.arange(16)).sum(),
        lambda x: (x.sum(1) * torch.arange(5)).sum(),
        lambda x: torch.cat([x.detach(), x], 1).sin().sum(),
        lambda x: x.T.contiguous().sin().sum(),
    ],
)
def test_gradients_of_any_stride_are_read_correctly(kind, loss):
    module, features = build(kind, CONFIGS), random_batch(CONFIGS, 5)
    oracle = Oracle(CONFIGS, module, options={"lr": 0.1})
    loss(module(features).values()).backward()
    loss(oracle(features)).backward()
    oracle.step()
    oracle.assert_matches(module)


def test_changing_the_batch_after_forward_does_not_reach_the_update():
    module, features = build("numba", CONFIGS), random_batch(CONFIGS, 5)
    twin = copy.deepcopy(module)
    step(twin, features)
    output = module(features).values()
    features.values().fill_(2**40)
    features.lengths().fill_(-5)
    descend(output)
    assert_same_tables(module, tables_of(twin))


def test_a_backward_pass_that_fails_changes_nothing_and_leaves_nothing_behind():
    module, features = build("numba", CONFIGS, *ADAM), random_batch(CONFIGS, 5)
    twin, early = copy.deepcopy(module), torch.ones(1, requires_grad=True).clone()
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (module(features).values().sum() + early).backward()
    step(module, features)
    step(twin, features)
    assert_same_tables(module, tables_of(twin))


def test_asking_for_other_gradients_does_not_train():
    module = build("numba", CONFIGS, is_weighted=True)
    before, features = copy_of_tables(module), random_batch(CONFIGS, 5, weighted=True)
    scale = torch.ones(1, requires_grad=True)
    inputs = [scale, features.weights().requires_grad_()]
    torch.autograd.grad((module(features).values() * scale).sum(), inputs)
    assert_same_tables(module, before)


def test_the_gradient_of_per_id_weights_is_refused_once_the_rows_have_changed():
    module = build("numba", CONFIGS, is_weighted=True)
    features = random_batch(CONFIGS, 5, weighted=True)
    features.weights().requires_grad_()
    stale = module(features).values()
    step(module, features)
    with pytest.raises(ValueError, match="updated after this forward call"):
        descend(stale)


def test_using_the_weights_directly_in_the_loss_raises():
    module = build("numba", CONFIGS)
    before = copy_of_tables(module)
    penalty = module.embedding_bags["u"].weight.norm()
    with pytest.raises(ValueError, match="fused table 'u' directly"):
        (module(random_batch(CONFIGS, 5)).values().sum() + penalty).backward()
    assert_same_tables(module, before)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        lambda f: torch.compile(f, backend="eager"),
        lambda f: torch.autocast("cpu")(f),
    ],
)
def test_checkpointing_compiling_and_autocast_change_nothing(wrap):
    module, features = build("numba", CONFIGS, *ADAM), random_batch(CONFIGS, 5)
    twin = copy.deepcopy(module)
    descend(wrap(lambda x: module(x).values().sin())(features))
    descend(twin(features).values().sin())
    assert_same_tables(module, tables_of(twin))


def test_inference_mode_first_does_not_spoil_training():
    module, features = copy.deepcopy(build("numba", CONFIGS, *ADAM)), random_batch(CONFIGS, 5)
    twin = copy.deepcopy(module)
    with torch.inference_mode():
        assert not module(features).values().requires_grad
    step(module, features)
    step(twin, features)
    assert_same_tables(module, tables_of(twin))


def test_tracing_is_refused_since_it_would_record_a_constant():
    module = build("numba", CONFIGS)
    with pytest.raises(TypeError, match="cannot be traced"):
        torch.jit.trace(lambda x: module(random_batch(CONFIGS, 1)).values() + x, torch.ones(1))


@pytest.mark.parametrize("kind", ["numba", "plain"])
def test_a_dropped_model_frees_its_tables(kind):
    module = build(kind, CONFIGS, *ADAM)
    step(module, random_batch(CONFIGS, 5))
    weight = weakref.ref(module.embedding_bags["t"].weight)
    del module
    gc.collect()
    assert weight() is None


def two_collections(**options):
    sequences = jagrec.EmbeddingCollection([table("sequence", 5, 3, "s")], **options)
    pooled = jagrec.EmbeddingBagCollection(CONFIGS, **options)
    return nn.ModuleDict({"pooled": pooled, "again": pooled, "inner": nn.Sequential(sequences)})


def test_fusing_keeps_weights_keys_sharing_and_frozen_tables():
    model = two_collections()
    model["pooled"].embedding_bags["u"].requires_grad_(False)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert jagrec.fuse_embedding_optimizer(model, *ADAM, torch.device("cpu")) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model["pooled"] is model["again"]
    assert isinstance(model["pooled"], jagrec.FusedEmbeddingBagCollection)
    assert isinstance(model["inner"][0], jagrec.FusedEmbeddingCollection)
    assert [weight.requires_grad for weight in model["pooled"].parameters()] == [True, False]


def test_fusing_meta_tables_gives_the_values_that_real_ones_would_have_had():
    torch.manual_seed(1)
    real = two_collections()
    torch.manual_seed(1)
    fused = jagrec.fuse_embedding_optimizer(two_collections(device="meta"), *ADAM)
    torch.testing.assert_close(fused.state_dict(), real.state_dict(), atol=0, rtol=0)


def test_fusing_a_bare_collection_returns_a_fused_copy():
    plain = jagrec.EmbeddingBagCollection(CONFIGS, is_weighted=True, out_of_range="skip")
    fused = jagrec.fuse_embedding_optimizer(plain, *ADAM)
    features = batch({"a": [[99, 1]], "b": [[2]], "u": [[]]}, torch.rand(3))
    torch.testing.assert_close(fused(features).values(), plain(features).values())


def test_fusing_refuses_to_untie_weights_or_to_do_nothing():
    model = nn.Sequential(jagrec.EmbeddingBagCollection(CONFIGS), nn.Linear(3, 12))
    model[1].weight = model[0].embedding_bags["t"].weight
    with pytest.raises(ValueError, match="'t' shares its weights"):
        jagrec.fuse_embedding_optimizer(model, *ADAM)
    with pytest.raises(ValueError, match="no plain collection"):
        jagrec.fuse_embedding_optimizer(model[1], *ADAM)


def test_tying_two_fused_tables_raises():
    module = build("numba", [table("", 4, 3, "a"), table("", 4, 3, "b")])
    module.embedding_bags["b"].weight = module.embedding_bags["a"].weight
    with pytest.raises(ValueError, match="share their weights"):
        module(batch({"a": [[1]], "b": [[1]]}))
