"""Each private name of PyTorch that jagrec uses still does what it did."""

import ast
import ctypes
import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.data import DataLoader, default_collate
from torch.utils.flop_counter import FlopCounterMode

from jagrec.support import torch_compat as compat
from tests.commands import ROOT

aten = torch.ops.aten


def private_names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom) and "torch" in ast.unparse(node):
            yield from re.findall(r"\w+", ast.unparse(node))


def test_no_other_module_uses_a_private_name_of_pytorch():
    paths = [path for path in ROOT.glob("src/jagrec/**/*.py") if path.name != "torch_compat.py"]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    ours = {
        "_replace",
        "_fields",
        "_asdict",
        "_make",
        "_exit",
        "_getvalue",
    }  # Python's and Numba's.
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    ours -= set(dir(nn.Module()))
    found = {
        f"{path.name}: {name}"
        for path, tree in trees.items()
        for name in private_names_in(tree)
        if re.fullmatch(r"_[A-Za-z]\w*", name) and name not in ours
    }
    assert not found


def test_each_name_has_a_test_here():
    names = re.findall(
        r"(?m)^(?:def |class |(?=[A-Z_]+\b.*=))(\w+)", Path(compat.__file__).read_text()
    )
    text = Path(__file__).read_text()
    assert [name for name in names if f"compat.{name}" not in text] == []


def test_edits_are_counted_through_views():
    tensor = torch.zeros(3)
    before = compat.edit_count(tensor)
    tensor[1:].add_(1)
    assert compat.edit_count(tensor) == before + 1


def test_lazy_tensors_are_told_apart():
    assert compat.memory_is_its_values(torch.ones(2))
    assert not compat.memory_is_its_values(torch.ones(2, dtype=torch.cfloat).conj().imag)
    assert not compat.memory_is_its_values(torch._efficientzerotensor(2))
    assert not compat.memory_is_its_values(torch._add_batch_dim(torch.ones(2, 2), 0, 1))


def test_sparse_tensors_are_read_and_subclassed_as_they_are():
    class Marked(torch.Tensor):
        pass

    sparse = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in compat.sparse_entries(sparse)] == [[2, 0, 2], [1, 2, 3]]
    marked = compat.as_subclass(Marked, sparse)
    assert (type(marked), marked.is_sparse) == (Marked, True)


def test_a_parameter_gets_other_memory_and_keeps_its_hooks():
    parameter, calls = nn.Parameter(torch.empty(2, device="meta")), []
    parameter.register_post_accumulate_grad_hook(calls.append)
    compat.swap_contents(parameter, nn.Parameter(torch.ones(2)))
    compat.set_accumulate_hooks(parameter, compat.accumulate_hooks(parameter))
    parameter.sum().backward()
    assert (parameter.tolist(), len(calls)) == ([1, 1], 1)


def test_pytorchs_own_optimizer_in_backward_is_found():
    parameter = nn.Parameter(torch.ones(2))
    assert compat.optimizer_in_backward(parameter) is None
    _apply_optimizer_in_backward(torch.optim.SGD, [parameter], {"lr": 0.5})
    assert compat.optimizer_in_backward(parameter) == (torch.optim.SGD, {"lr": 0.5})


def test_a_wrapper_tensor_sees_its_operators():
    class Wrapper(torch.Tensor):
        __torch_function__ = compat.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return None if compat.foreach_name(func) else torch.zeros(2, 3)

    seen, wrapper = [], compat.wrapper_tensor(Wrapper, (2, 3), torch.half, torch.device("cpu"))
    assert type(wrapper.double()) is torch.Tensor
    torch._foreach_mul_([wrapper], 2)
    assert (wrapper.shape, seen[0].overloadpacket) == ((2, 3), compat.TO_COPY)
    assert list(map(compat.foreach_name, seen)) == [None, "mul_"]
    assert compat.UNSAFE_VIEW(torch.ones(6), [2, 3]).shape == (2, 3)


def test_a_schema_says_what_an_operator_writes():
    assert not compat.schema_of(aten.add.Tensor).is_mutable
    schema = compat.schema_of(aten.add.out)
    assert schema.is_mutable
    assert [a.name for a in schema.arguments if a.is_out and a.alias_info.is_write] == ["out"]


def test_trees_and_samples_of_a_new_class():
    class Word(str):
        pass

    compat.register_collate(Word, " ".join)
    assert default_collate([{"a": Word("x")}, {"a": Word("y")}]) == {"a": "x y"}
    doubled = compat.pytree.tree_map_only(int, lambda n: 2 * n, {"a": [1, "b"]})
    assert compat.pytree.tree_leaves(doubled) == [2, "b"]


def test_a_class_says_how_it_is_flattened_to_a_given_structure():
    class Pair(list):
        pass

    compat.pytree.register_pytree_node(Pair, lambda p: (list(p), None), lambda v, _: Pair(v))
    compat.register_flatten_as(Pair, lambda pair, spec: pair[::-1])
    spec = compat.pytree.tree_structure(Pair([0, 0]))
    assert compat.fx_pytree.tree_flatten_spec(Pair([1, 2]), spec) == [2, 1]


def test_a_rewound_loader_is_noticed():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    marker = compat.epoch_marker(iterator)
    next(iterator)
    assert compat.epoch_marker(iterator) is marker
    assert iter(loader) is iterator
    assert compat.epoch_marker(iterator) is not marker


@pytest.mark.parametrize("keeps", [False, True])
def test_a_backward_pass_can_be_asked_about_itself(keeps):
    leaf, seen = torch.ones(2, requires_grad=True), []
    used, unused = leaf * 2, leaf * 3
    loss = used.sum()

    def look(_):
        compat.after_backward(lambda: seen.append(leaf.grad.tolist()))
        reached = [compat.backward_will_reach(t.grad_fn) for t in (used, unused)]
        seen.extend([compat.backward_pass_id() >= 0, compat.backward_keeps_graph(), reached])
        seen.append(compat.running_node() is loss.grad_fn)

    loss.grad_fn.register_prehook(look)
    loss.backward(retain_graph=keeps)
    assert seen == [True, keeps, [True, False], True, [2, 2]]
    assert (compat.backward_pass_id(), compat.running_node()) == (-1, None)


def test_clipping_shows_its_parameters(monkeypatch):
    for function in nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_:
        (cell,) = function.__closure__
        monkeypatch.setattr(cell, "cell_contents", cell.cell_contents)  # To restore it.
    seen, parameter = [], nn.Parameter(torch.ones(1))
    compat.before_clipping(seen.extend)
    for clip, limit in (nn.utils.clip_grad_norm_, 2), (nn.utils.clip_grad_value_, 1):
        parameter.grad = torch.full([1], 3.0)
        clip(iter([parameter]), limit)
        assert (seen.pop() is parameter, parameter.grad.item()) == (True, pytest.approx(limit))


def test_a_module_takes_over_converting_saving_and_loading():
    class Own(compat.Module):
        def _convert_tensors(self, convert, recurse):
            calls.append(convert(torch.ones(1)).dtype)

        def _save_own_state(self, destination, prefix, keep_vars):
            destination[prefix + "own"] = torch.ones(1)

        def _load_own_state(
            self, state_dict, prefix, metadata, strict, missing, unexpected, errors
        ):
            calls.append(list(state_dict))

    calls, model = [], nn.Sequential(Own())
    model.half().load_state_dict(model.state_dict())
    assert calls == [torch.half, ["0.own"]]


def test_a_module_says_how_its_children_are_reached():
    class Holder(compat.Module):
        def _unnamed_steps(self):
            return {"weight": "inner"}

    holder = Holder()
    holder.inner = nn.Linear(1, 1, bias=False)
    holder.state_dict = holder.inner.state_dict
    assert list(get_model_state_dict(holder)) == ["weight"]


def test_a_modules_own_members_hooks_and_resetter():
    model = nn.BatchNorm1d(2)
    compat.children_of(model)["child"] = nn.MultiheadAttention(2, 1)
    assert compat.parameters_of(model)["weight"] is model.weight
    assert compat.weights_of_children(nn.Sequential(model, nn.ReLU())) == [model.weight, None]
    assert compat.buffers_of(model)["running_mean"] is model.running_mean
    compat.convert_tensors(model, torch.Tensor.double, recurse=False)
    assert (model.weight.dtype, model.child.in_proj_weight.dtype) == (torch.double, torch.float)
    assert all(map(compat.resetter_of, [model, model.child]))

    lazy = nn.LazyLinear(2)
    assert compat.awaits_first_call(lazy)
    lazy(torch.ones(1))
    assert not compat.awaits_first_call(lazy)

    assert not compat.runs_hooks(model)
    for kind in "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook":
        with getattr(model, f"register_{kind}")(print):
            assert compat.runs_hooks(model)
            assert compat.has_forward_hooks(model) == kind.startswith("forward")
        with getattr(nn.modules.module, f"register_module_{kind}")(print):
            assert compat.runs_hooks(model)


def test_tracers_and_transforms_are_noticed():
    def look(x):
        seen.append((compat.is_fx_tracing(), compat.is_transformed(), compat.has_dispatch_mode()))
        return x

    seen, x = [], torch.ones(2)
    look(x)
    torch.fx.symbolic_trace(look)
    torch.vmap(look)(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    with FlopCounterMode(display=False):
        look(x)
    assert seen == [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 0), (0, 0, 1)]


def test_an_exported_graph_keeps_what_it_was_told():
    class Model(nn.Module):
        def forward(self, x):
            sizes.append(compat.example_value(x.size(0)))
            compat.require(x < 5, "too large")
            compat.assume((count := x.sum().item()) > 0)
            return torch.ones(count) if count > 0 else x

    sizes, shapes = [], ({0: torch.export.Dim.DYNAMIC},)
    graph = torch.export.export(Model(), (torch.arange(3),), dynamic_shapes=shapes).module()
    assert (sizes, len(graph(torch.arange(4)))) == ([3], 6)
    with pytest.raises(RuntimeError, match="too large"):
        graph(torch.arange(9))


def test_the_compiler_runs_marked_functions_and_reports_its_failures():
    @compat.run_when_traced
    def factor():
        return len(Path(__file__).stat())

    def broken(*_):
        raise OSError("no compiler")

    compiled = torch.compile(lambda x: x * factor(), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == factor()
    with pytest.raises(compat.compiler_failures(), match="no compiler"):
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))
    keys = torch.compile(nn.Linear(1, 1), backend="eager").state_dict()
    assert f"{compat.COMPILED_CHILD}.weight" in keys


def test_process_groups_and_parallel_wrappers(tmp_path):
    limit, model, running = datetime.timedelta(seconds=77), nn.Linear(1, 1), []
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), limit, world_size=1, rank=0)
    try:
        assert (compat.timeout_of(dist.group.WORLD), compat.count_process_groups()) == (limit, 1)
        assert len({compat.new_local_group([0], backend="gloo").group_name for _ in "ab"}) == 2
        assert dist.new_group().group_name == "1"
        world = dist.group.WORLD
        world.bound_device_id = bound = torch.device("cuda", 0)
        with mock.patch.object(
            dist, "new_group", side_effect=lambda *_, **__: world.bound_device_id
        ):
            assert (compat.new_local_group([0]), world.bound_device_id) == (None, bound)
        world.bound_device_id = None
        model.register_forward_hook(lambda *_: running.append(compat.running_data_parallel()))
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(torch.ones(1))
        model(torch.ones(1))
        assert running == [wrapped, None]
        sharded = fully_shard(nn.Sequential(nn.Linear(1, 1)), mesh=init_device_mesh("cpu", (1,)))
        assert [compat.is_under_fsdp(module) for module in (sharded[0], model)] == [True, False]
    finally:
        dist.destroy_process_group()


def test_unscaling_finds_an_overflow():
    gradient, overflows = torch.tensor([4, torch.inf]), torch.zeros(1)
    compat.UNSCALE([gradient], overflows, torch.tensor(0.5))
    assert (gradient[0], overflows) == (2, 1)


def test_sharded_tensors_and_their_specs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        piece, place = torch.ones(2, 3), ([0, 0], [2, 3], "rank:0/cpu")
        whole = compat.make_sharded_tensor(piece, [(*place, piece)], None)
        assert whole.local_shards()[0].tensor is piece
        assert list(map(compat.is_sharded_tensor, (whole, piece))) == [True, False]
        assert type(whole).__module__.startswith(compat.SHARDED_TENSORS)
        spec = compat.make_sharding_spec([place])
        assert spec.shards == whole.metadata().shards_metadata
        assert type(spec).__module__.startswith(compat.SHARDING_SPECS)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("cause", ["timeout", "closed"])
def test_a_silent_peer_is_told_from_one_that_has_left(cause, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, limit = dist.HashStore(), datetime.timedelta(seconds=60)
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda r: dist.ProcessGroupGloo(store, r, 2, limit), range(2)))
    options = dist.AllreduceOptions()
    options.timeout = limit if cause == "closed" else datetime.timedelta(seconds=0.1)
    if cause == "closed":
        groups.pop()
    with pytest.raises(RuntimeError) as caught:
        groups[0].allreduce([torch.ones(1)], options).wait()
    assert compat.connection_failure(caught.value) == cause
    assert compat.connection_failure(RuntimeError("invalid shape")) is None


def test_autocast_on_any_device_is_seen():
    assert not compat.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert compat.is_any_autocast_enabled()


def test_native_code():
    assert ctypes.CDLL(compat.CORE_LIBRARY).torch_parallel_for
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build has no oneDNN")
    assert {compat.onednn_takes(torch.half), compat.onednn_takes(torch.bfloat16)} <= {False, True}
