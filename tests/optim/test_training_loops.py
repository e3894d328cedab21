"""Fused tables in the loops that people write, against a dense model under torch.optim."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, lr_scheduler

import jagrec
from jagrec import CombinedOptimizer, GradientClipping, KeyedOptimizerWrapper, WarmupPolicy
from tests.kinds import build, table
from tests.oracle import OPTIMIZERS, Oracle, batch, descend, random_batch

CONFIGS = [table("pooled", 12, 3, "t", ["a", "b"]), table("pooled", 30, 3, "u")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.head = jagrec.EmbeddingBagCollection(CONFIGS), nn.Linear(9, 1)

    def forward(self, features):
        return self.head(self.tables(features).values()).sub(1).square().sum()


def fuse(plain, kind=Adagrad, **options):
    model = jagrec.fuse_embedding_optimizer(copy.deepcopy(plain), kind, options)
    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    wrapper = KeyedOptimizerWrapper(dense, lambda parameters: kind(parameters, **options))
    return model, CombinedOptimizer([wrapper, ("tables", model.tables.fused_optimizer())])


@pytest.fixture
def both():
    """Adagrad leaves rows with a zero gradient alone, so dense and fused must agree."""
    plain = Net()
    options = {"lr": 0.1, "initial_accumulator_value": 0.1}
    return (plain, Adagrad(plain.parameters(), **options)), fuse(plain, **options)


def batches(count=5):
    torch.manual_seed(1)
    return [random_batch(CONFIGS, 4) for _ in range(count)]


def train(model, optimizer, count=5, after_step=lambda: None):
    for features in batches(count):
        optimizer.zero_grad()
        model(features).backward()
        optimizer.step()
        after_step()


def assert_agree(both):
    torch.testing.assert_close(both[1][0].state_dict(), both[0][0].state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulated_half_batches_give_the_update_of_the_whole(both, set_to_none):
    jagrec.defer_updates(both[1][0])
    for model, optimizer in both:
        for i, features in enumerate(batches(8)):
            model(features).backward()
            if i % 2 and i != 3:  # The second pair's gradients are thrown away.
                optimizer.step()
            if i % 2:
                optimizer.zero_grad(set_to_none)
    assert_agree(both)


@pytest.mark.parametrize("norm_type", [2, 1, float("inf")])
def test_clipping_takes_one_norm_over_tables_and_dense_parameters(both, norm_type):
    (plain, _), (fused, _) = both
    jagrec.defer_updates(fused)
    for features in batches():
        (plain(features) + fused(features)).backward()
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.5, norm_type)
        assert expected > 0.5
        torch.testing.assert_close(jagrec.clip_grad_norm_(fused, 0.5, norm_type), expected)
        for _, optimizer in both:
            optimizer.step()
            optimizer.zero_grad()
    assert_agree(both)


@pytest.mark.parametrize("clipping", [GradientClipping.NORM, GradientClipping.VALUE])
def test_the_clipping_optimizer_clips_tables_too(both, clipping):
    (plain, dense), (fused, combined) = both
    clip = {"norm": nn.utils.clip_grad_norm_, "value": nn.utils.clip_grad_value_}[clipping.value]
    dense.register_step_pre_hook(lambda *_: clip(plain.parameters(), 0.2) and None)
    train(plain, dense)
    train(fused, jagrec.GradientClippingOptimizer(combined, clipping, 0.2))
    assert_agree(both)


def test_a_loss_scaler_unscales_tables_and_skips_their_overflows(both):
    jagrec.defer_updates(both[1][0])
    for model, optimizer in both:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for i, features in enumerate(batches()):
            optimizer.zero_grad()
            scaler.scale(model(features) * (float("inf") if i == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    assert_agree(both)


@pytest.mark.parametrize("data_type", [jagrec.DataType.FP16, jagrec.DataType.BF16])
def test_half_tables_keep_float32_gradients_while_they_wait(data_type):
    config = table("numba", 5, 3, "t", data_type=data_type, init_fn=nn.init.ones_)
    module = jagrec.defer_updates(build("numba", [config], options={"lr": 0.25}))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(2):
        scaler.scale(module(batch({"t": [[2]]})).values().sum()).backward()
    scaler.step(module.fused_optimizer())
    assert module.embedding_bags["t"].weight[:, 0].tolist() == [1, 1, 0.5, 1, 1]


def test_clipping_without_deferring_raises(both):
    model, _ = both[1]
    model(batches()[0]).backward()
    with pytest.raises(ValueError, match="defer_updates"):
        jagrec.clip_grad_norm_(model, 1)


def test_a_deferred_table_in_a_second_optimizer_raises(both):
    model, optimizer = both[1]
    jagrec.defer_updates(model)(batches()[0]).backward()
    SGD(model.parameters()).step()
    with pytest.raises(ValueError, match="second optimizer"):
        optimizer.step()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.3),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, 9, cycle_momentum=False),
    ],
)
def test_schedulers_act_on_tables(both, schedule):
    for model, optimizer in both:
        train(model, optimizer, after_step=schedule(optimizer).step)
    assert_agree(both)


def test_a_scheduler_can_cycle_a_fused_momentum():
    module = build("numba", CONFIGS)
    oracle = Oracle(CONFIGS, module)
    optimizers = [module.fused_optimizer(), *oracle.optimizers.values()]
    schedulers = [lr_scheduler.OneCycleLR(optimizer, 0.5, 9) for optimizer in optimizers]
    for features in batches():
        descend(module(features).values())
        descend(oracle(features))
        optimizers[0].step()
        oracle.step()
        for scheduler in schedulers:
            scheduler.step()
    oracle.assert_matches(module)


def test_warm_up_sets_the_rate_of_tables_and_resumes(both):
    (plain, dense), (fused, combined) = both
    stages = [jagrec.WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.2)]
    train(plain, dense, 3, lr_scheduler.LinearLR(dense, 0.2, total_iters=4).step)
    warming = jagrec.WarmupOptimizer(combined, stages, lr=0.1)
    train(fused, warming, 3)
    assert_agree(both)
    resumed = jagrec.WarmupOptimizer(fuse(plain)[1], stages, lr=0.1)
    resumed.load_state_dict({"state": warming.state_dict()["state"]})
    assert [group["lr"] for group in resumed.param_groups] == pytest.approx([0.08, 0.08])


@pytest.mark.parametrize(
    ("policy", "factors"),
    [
        (WarmupPolicy.NONE, [1, 1, 1, 1]),
        (WarmupPolicy.CONSTANT, [0.5, 0.5, 0.5, 0.5]),
        (WarmupPolicy.POLY, [1, 0.5**0.5, 0, 0]),
        (WarmupPolicy.STEP, [1, 1, 0.5, 0.5]),
        (WarmupPolicy.INVSQRT, [1, 1, 2**-0.5, 3**-0.5]),
        (WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS, [1, 0.75, 1, 0.75]),
        (WarmupPolicy.INTERPOLATE, [0.5, 0.4, 0.3, 0.2]),
    ],
)
def test_warm_up_policies(both, policy, factors):
    stage = jagrec.WarmupStage(policy, 3, 0.5, 2, 2, 2, start_interpolating_iters=0, end_value=0.2)
    optimizer, rates = jagrec.WarmupOptimizer(both[1][1], [stage], lr=1), []
    for _ in range(5):
        rates.append(optimizer.param_groups[1]["lr"])
        optimizer.step()
    assert rates == pytest.approx([*(2 * factor for factor in factors), 1])


def test_state_loads_by_name_into_a_fresh_optimizer():
    model, optimizer = fuse(Net(), Adam, lr=0.1)
    train(model, optimizer, after_step=lr_scheduler.StepLR(optimizer, 2).step)
    saved = copy.deepcopy(optimizer.state_dict())
    assert list(saved["state"]) == [
        "head.weight",
        "head.bias",
        "tables.t.weight",
        "tables.u.weight",
    ]
    assert set(saved["state"]["tables.t.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
    twin, resumed = fuse(Net(), Adam, lr=0.1)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    train(model, optimizer)
    train(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"].pop("tables.u.weight"), "nothing for 'tables.u.weight'"),
        (lambda s: s["state"].update(other={}), r"not here: \['other'\]"),
        (lambda s: s["state"]["tables.u.weight"].update(sum=torch.ones(1)), "'tables.u.weight' is"),
        (lambda s: s["param_groups"].pop(), "param groups"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(both, damage, message):
    model, optimizer = both[1]
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, atol=0, rtol=0)


def test_init_state_creates_state_and_changes_no_result():
    plain = Net()
    both = [fuse(plain, Adam, weight_decay=0.5) for _ in range(2)]
    both[1][1].init_state()
    assert set(both[1][1].state_dict()["state"]["head.bias"]) == {"step", "exp_avg", "exp_avg_sq"}
    for pair in both:
        train(*pair)
    assert_agree(both)


def test_combining_refuses_a_parameter_twice_and_unnamed_optimizers(both):
    model, optimizer = both[1]
    with pytest.raises(ValueError, match="in two optimizers"):
        CombinedOptimizer([optimizer, KeyedOptimizerWrapper(dict(model.named_parameters()), SGD)])
    with pytest.raises(TypeError, match="KeyedOptimizerWrapper"):
        CombinedOptimizer([both[0][1]])


@pytest.mark.parametrize("before_fusing", [True, False])
def test_each_table_can_have_its_own_optimizer(before_fusing):
    module = jagrec.EmbeddingBagCollection(CONFIGS)
    oracle = Oracle(CONFIGS, module, *OPTIMIZERS["momentum"])
    oracle.optimizers["u"] = Adam([oracle.tables["u"]], lr=0.05)
    for fuses in (False, True) if before_fusing else (True, False):
        if fuses:
            module = jagrec.fuse_embedding_optimizer(module, *OPTIMIZERS["momentum"])
        else:
            chosen = module.embedding_bags["u"].parameters()
            jagrec.apply_optimizer_in_backward(Adam, chosen, {"lr": 0.05})
    assert [group["lr"] for group in module.fused_optimizer().param_groups] == [0.1, 0.05]
    for features in batches():
        descend(module(features).values())
        descend(oracle(features))
        oracle.step()
    oracle.assert_matches(module)


def test_the_filter_separates_what_steps_in_backward():
    model = Net()
    jagrec.apply_optimizer_in_backward(SGD, model.tables.parameters(), {"lr": 0.1})
    rest = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    assert list(rest) == ["head.weight", "head.bias"]
    assert len(list(jagrec.in_backward_optimizer_filter(model.named_parameters(), True))) == 2
    with pytest.raises(ValueError, match="is not fused"):
        jagrec.defer_updates(model)


@pytest.mark.parametrize("make", [torch.optim.NAdam, lambda p: SGD(p, 0.1, 0.9, dampening=0.5)])
def test_init_state_refuses_optimizers_whose_first_step_it_would_change(make):
    optimizer = KeyedOptimizerWrapper({"p": nn.Parameter(torch.ones(2))}, make)
    with pytest.raises(ValueError, match="first real step"):
        optimizer.init_state()
    assert not optimizer.state_dict()["state"]


def test_a_fresh_optimizer_refuses_state_of_another_shape():
    optimizer = KeyedOptimizerWrapper({"p": nn.Parameter(torch.ones(1, 5))}, Adam)
    with pytest.raises(ValueError, match=r"exp_avg of 'p' is \[1, 3\]"):
        optimizer.load_state_dict({"state": {"p": {"exp_avg": torch.ones(1, 3)}}})


def test_setting_the_step_reaches_a_nested_warm_up(both):
    warming = jagrec.WarmupOptimizer(both[1][1], [jagrec.WarmupStage(max_iters=4, value=0)], lr=1)
    jagrec.GradientClippingOptimizer(warming).set_optimizer_step(2)
    assert warming.param_groups[0]["lr"] == 0.5
