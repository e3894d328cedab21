"""The dense layers' kernels, against plain operators in float64."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import jagrec
from jagrec.kernels import dense
from jagrec.kernels.cpu import threads
from jagrec.modules.interaction import dot_interaction
from jagrec.modules.linear import Layer, through_layers
from tests.kinds import table


@pytest.fixture(params=["library", "kernel", "both"])
def _every_size_is_large(request, monkeypatch):
    monkeypatch.setattr(dense, "FEWEST_ROWS", 1)
    monkeypatch.setattr(dense, "LARGE_PRODUCT", 5000 if request.param == "both" else 1)
    monkeypatch.setattr(dense, "beats_the_library", lambda: request.param == "kernel")


def plain_interaction(first, others):
    vectors = [first, *others.unbind(1)]
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    return torch.cat([first, *dots], 1)


def assert_same_both_ways(function, oracle, inputs, node):
    twins = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    found, expected = function(*inputs), oracle(*twins)
    assert node in found.grad_fn.name()
    gradient = torch.randint(-2, 3, found.shape[::-1]).float().t()
    found.backward(gradient)
    expected.backward(gradient.double())
    torch.testing.assert_close(
        [found, *(t.grad for t in inputs)],
        [expected, *(t.grad for t in twins)],
        check_dtype=False,
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("dim", [8, 27, 32])
def test_the_interaction_is_every_pairs_dot_product(dim):
    for samples, count in (0, 3), (5, 1), (3, 2), (2, 16), (2, 17), (2, 32), (2, 50), (131, 26):
        inputs = [torch.randn(dim, samples).t(), torch.randn(samples, count, dim)]
        inputs = [t.requires_grad_() for t in inputs]
        assert_same_both_ways(dot_interaction, plain_interaction, inputs, "_Interaction")


@pytest.mark.parametrize("samples", [1, 3])
def test_a_few_rows_without_gradients_score_as_they_do_in_training(samples):
    (model, _), x, sparse = dense_part(), torch.randn(samples, 5), torch.randn(samples, 3, 8)
    layer = next(module for module in model.modules() if isinstance(module, nn.Linear))
    bias = layer.bias.detach()
    del layer.bias
    layer.bias = bias  # No longer a parameter.
    expected = plain_interaction(layer(x).relu(), sparse)
    with torch.no_grad():
        torch.testing.assert_close(model.inter_arch(model.dense_arch(x), sparse), expected)


@pytest.mark.usefixtures("_every_size_is_large")
def test_layers_of_any_shape_have_pytorchs_gradients():
    choose = random.Random(0).choice
    for _ in range(100):
        rows, *sizes = (choose([1, 2, 15, 16, 17, 64, 65, 150]) for _ in range(choose([3, 4, 5])))
        relus, shapes = [choose([False, True]) for _ in sizes[1:]], [(rows, sizes[0])]
        for inner, width in itertools.pairwise(sizes):
            shapes += [(width, inner), (width,)]
        # Small whole numbers, so that no rounding can tip a ReLU.
        inputs = [torch.randint(-1, 2, shape).float() for shape in shapes]
        for tensor in [choose(inputs), *(t for t in inputs if choose([False, True]))]:
            tensor.requires_grad_()

        def fused(x, *parameters, relus=relus):
            return through_layers(x, list(map(Layer, parameters[::2], parameters[1::2], relus)))

        def plain(x, *parameters, relus=relus):
            for weight, bias, relu in zip(parameters[::2], parameters[1::2], relus, strict=True):
                x = (x @ weight.T + bias).relu() if relu else x @ weight.T + bias
            return x

        assert_same_both_ways(fused, plain, inputs, "_Layers")


def test_a_product_of_any_views_is_right_and_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(dense, "takes_kernel", lambda *_: True)
    monkeypatch.setattr(threads, "BYTES_PER_WORKER", 1)
    choose = random.Random(0).choice

    def view(*shape):
        whole = torch.randn(shape[0] + 3, 2 * shape[1])
        parts = whole[3:, : shape[1]], whole[3:, ::2], whole[:1, : shape[1]].expand(shape)
        return choose([*parts, torch.randn(shape), *[torch.randn(shape[::-1]).t()] * 3])

    for _ in range(60):
        rows, depth, columns = (choose([1, 5, 16, 47, 64, 100, 203, 530]) for _ in range(3))
        left, right, bias, found = view(rows, depth), view(depth, columns), torch.randn(columns), []
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            found.append(dense.product(left, right, bias, relu=True))
        torch.testing.assert_close(found[1:], found[:1] * 2, atol=0, rtol=0)
        expected = (left.double() @ right.double() + bias).relu().float()
        torch.testing.assert_close(found[0], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.usefixtures("_every_size_is_large")
def test_a_nan_passes_a_relu():
    inputs = torch.randn(70, 20)
    inputs[3, 4] = torch.nan
    assert jagrec.MLP(20, [33])(inputs).isnan().any(1).nonzero().tolist() == [[3]]


def dense_part():
    tables = jagrec.EmbeddingBagCollection([table("", 9, 8, key) for key in "abc"])
    model = jagrec.DLRM(tables, 5, [8], [12, 1])
    sparse = torch.randn(6, 3, 8)
    return model, lambda x, m=model: m.over_arch(m.inter_arch(m.dense_arch(x), sparse.to(x.dtype)))


def penalty_gradient(function, x):
    (slope,) = torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def forward_mode(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = function(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        return torch.autograd.forward_ad.unpack_dual(dual).tangent


@pytest.mark.usefixtures("_every_size_is_large")
@pytest.mark.parametrize(
    "derive",
    [
        penalty_gradient,
        forward_mode,
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
)
def test_second_derivatives_and_function_transforms_work(derive):
    (model, function), x = dense_part(), torch.randn(6, 5)
    twin = copy.deepcopy(model).double()
    expected = derive(lambda x: function(x, twin), x.double())
    torch.testing.assert_close(derive(function, x), expected, check_dtype=False, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("_every_size_is_large")
def test_hooks_pruning_autocast_and_more_dimensions_are_honoured():
    mlp, x = jagrec.MLP(4, [6]), torch.randn(2, 3, 4)
    (layer,) = [module for module in mlp.modules() if isinstance(module, nn.Linear)]
    torch.testing.assert_close(mlp(x), layer(x).relu())
    with torch.autocast("cpu"):
        assert mlp(x).dtype == torch.bfloat16
    with layer.register_forward_hook(lambda *given: given[2] * 0):
        assert not mlp(x).any()
    prune.random_unstructured(layer, "weight", 0.5)
    layer.weight_orig.data.mul_(2)
    torch.testing.assert_close(mlp(x), layer(x).relu())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        jagrec.MLP(5, [6])(x)


@pytest.mark.usefixtures("_every_size_is_large")
def test_outputs_that_are_held_are_not_reused():
    mlp, inputs = jagrec.MLP(4, [256]), torch.randn(3, 256, 4)
    held = [mlp(x) for x in inputs]
    torch.testing.assert_close(torch.stack(held), mlp.double()(inputs.double()).float())


class _DensePart(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.parts = nn.ModuleList([model.dense_arch, model.inter_arch, model.over_arch])

    def forward(self, numbers, vectors):
        return self.parts[2](self.parts[1](self.parts[0](numbers), vectors))


@pytest.mark.extended
@pytest.mark.parametrize("cross", [False, True])
def test_the_models_trace_and_export_to_plain_operators(cross, monkeypatch):
    monkeypatch.setattr(dense, "FEWEST_ROWS", 1)
    configs = [table("", 9, 8, key) for key in "abc"]
    sizes = jagrec.EmbeddingBagCollection(configs), 5, [8], [12, 1]
    model = jagrec.DLRM_DCN(*sizes, 2, 4) if cross else jagrec.DLRM(*sizes)
    part, inputs = _DensePart(model), (torch.randn(6, 5), torch.randn(6, 3, 8))
    samples, others = {0: torch.export.Dim("samples")}, (torch.randn(9, 5), torch.randn(9, 3, 8))
    for strict in False, True:
        exported = torch.export.export(part, inputs, dynamic_shapes=[samples] * 2, strict=strict)
        assert "jagrec" not in str(exported.graph)
        torch.testing.assert_close(exported.module()(*others), part(*others))
    traced = torch.jit.trace(part, inputs)
    assert "PythonOp" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(*others), part(*others))
