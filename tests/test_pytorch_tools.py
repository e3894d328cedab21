"""Each cell of the table in docs/pytorch-tools.md, against the same tool on plain PyTorch."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import jagrec
from tests import ranks
from tests.tools import (
    DIM,
    KEYS,
    ROWS,
    Twin,
    assert_same_weights,
    batch,
    build,
    loss_of,
    optimizers_of,
    train,
    weights_of,
)

KINDS = {
    "Plain": ["plain"],
    "Plain, in backward": ["plain in backward"],
    "Fused": ["fused"],
    "Id-mapped": ["plain mapped", "fused mapped"],
    "Offloaded": ["offloaded"],
    "Sharded": ["sharded"],
}
TOOLS = {}


def tool(row, **options):
    """Register the function that applies a row's tool to a model and to its twin."""

    def register(function):
        TOOLS[row] = functools.partial(function, **options)
        return function

    return register


def defer(model):
    if list(jagrec.in_backward_optimizer_filter(model.named_parameters(), include=True)):
        jagrec.defer_updates(model)


@tool("DistributedDataParallel")
def data_parallel(model, twin, **_):
    train(nn.parallel.DistributedDataParallel(model))
    train(twin)
    assert_same_weights(model, twin)


@tool("fully_shard", ignores=False)
@tool("fully_shard, with tables as ignored_params", ignores=True)
def fully_sharded(model, twin, kind, ignores, **_):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    fully_shard(
        model, mesh=mesh, ignored_params=set(model.tables.parameters()) if ignores else None
    )
    train(model, [0])

    def keep_own_gradients(twin):
        twin.tables.zero_grad()
        own = (twin(*batch(ranks.rank())) - 1).square().mean()
        own.backward(inputs=list(twin.tables.parameters()))

    train(twin, [0], before_step=keep_own_gradients if ignores and kind != "sharded" else None)
    with torch.no_grad():
        assert_close(model(*batch(9)), twin(*batch(9)))


@tool("checkpoint", reentrant=False)
@tool("checkpoint, reentrant", reentrant=True)
def checkpointed(model, twin, reentrant, **_):
    def run(module, *inputs):
        def segment(x):
            return x.tanh() + module(*inputs)

        def nested(x):
            return checkpoint(segment, segment(x), use_reentrant=reentrant)

        return checkpoint(nested, module(*inputs), use_reentrant=reentrant)

    for module in model, twin:
        train(module, run=functools.partial(run, module))
    assert_same_weights(model, twin)


@tool("GradScaler", scales=True)
@tool("float16 autocast", dtype=torch.float16)
@tool("bfloat16 autocast", dtype=torch.bfloat16)
@tool("GradScaler and float16 autocast, deferred", scales=True, dtype=torch.float16, defers=True)
def mixed_precision(model, twin, scales=False, dtype=None, defers=False, **_):
    if defers:
        defer(model)
    for module in model, twin:
        scaler, optimizers = torch.amp.GradScaler("cpu", 256, enabled=scales), optimizers_of(module)
        for step in range(3):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = loss_of(module, step)
            scaler.scale(loss * (torch.inf if defers and step == 1 else 1)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            module.zero_grad()
    tolerance = torch.finfo(dtype).eps if dtype else 1e-6
    assert_same_weights(model, twin, atol=tolerance, rtol=0)


@tool("clip_grad_norm_, deferred", clip=nn.utils.clip_grad_norm_)
@tool("clip_grad_value_, deferred", clip=nn.utils.clip_grad_value_)
def clipped(model, twin, clip, **_):
    defer(model)
    for module in model, twin:
        train(module, before_step=lambda module: clip(module.parameters(), 0.05))
    assert_same_weights(model, twin)


@tool("An optimizer of the dense layers alone, deferred")
def never_stepped(model, twin, **_):
    defer(model)
    for module in model, twin:
        train(module, range(40), [torch.optim.SGD(module.head.parameters(), lr=0)])
    assert_same_weights(model, twin)


@tool("AveragedModel", use_buffers=False)
@tool("AveragedModel, with use_buffers", use_buffers=True)
def averaged(model, twin, use_buffers, **_):
    found = []
    for module in model, twin:
        optimizers, ema = optimizers_of(module), swa_utils.get_ema_multi_avg_fn(0.7)
        averages = [
            swa_utils.AveragedModel(module, multi_avg_fn=function, use_buffers=use_buffers)
            for function in (None, ema)
        ]
        for step in range(3):
            train(module, [step], optimizers)
            for average in averages:
                average.update_parameters(module)
        found.append(list(map(weights_of, averages)))
    assert_close(*found)


@tool("nn.init")
def initialised(model, **_):
    for init in (
        functools.partial(nn.init.normal_, mean=3),
        functools.partial(nn.init.trunc_normal_, a=-1, b=1),
        nn.init.xavier_uniform_,
        nn.init.ones_,
    ):
        torch.manual_seed(5)
        expected = [init(torch.empty(ROWS, DIM)) for _ in KEYS]
        torch.manual_seed(5)
        model.apply(lambda m, init=init: isinstance(m, nn.EmbeddingBag) and init(m.weight))
        state = jagrec.full_state_dict(model)
        assert_close([state[f"tables.embedding_bags.{key}.weight"] for key in KEYS], expected)
    assert weights_of(model)[0].eq(1).all()


@tool("Module.to(dtype)")
def converted(model, twin, **_):
    for module in model, twin:
        train(module.to(torch.bfloat16))
    assert_close(model(*batch(9)), twin(*batch(9)), atol=0.05, rtol=0)
    assert_same_weights(model.float(), twin.float(), atol=0.02, rtol=0)


@tool("get_state_dict, set_state_dict")
def saved_and_restored(model, twin, kind, folder):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    first = model, optimizers_of(model)
    train(model, range(2), first[1])
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    other = build(kind, seed=1, places=["table_wise", "row_wise"])
    second = other, optimizers_of(other)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    steps = range(2 if "in backward" in kind else 4)  # That optimizer cannot be passed.
    train(other, steps[2:], second[1])
    train(twin, steps)
    assert_same_weights(other, twin)


def as_onnx(model, example, shapes):
    import onnxruntime

    program = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(ids, lengths):
        (output,) = session.run(None, {"ids": ids.numpy(), "lengths": lengths.numpy()})
        return torch.from_numpy(output)

    return run


def as_program(model, example, shapes):
    return torch.export.export(model, example, dynamic_shapes=shapes).module()


@tool("torch.jit.script", convert=lambda model, *_: torch.jit.script(model))
@tool("torch.jit.trace", convert=lambda model, example, _: torch.jit.trace(model, example))
@tool("torch.export, from one sample", convert=as_program)
@tool("torch.onnx.export", convert=as_onnx)
def as_a_graph(model, twin, convert, **_):
    example = torch.arange(3), torch.tensor([1, 2])
    graph = convert(getattr(model, "module", model).eval(), example, [{0: Dim.DYNAMIC}] * 2)
    for samples in 1, 7:
        assert_close(graph(*batch(2, samples)), twin(*batch(2, samples)))


@tool("default_collate")
def collated(model, twin, **_):
    net, samples = getattr(model, "module", model), [batch(seed, 1) for seed in range(4)]
    features = default_collate(
        [jagrec.KeyedJaggedTensor(KEYS, ids * net.stretch, lengths=n) for ids, n in samples]
    )
    assert_close(net.tables(features).values(), torch.cat([twin.pooled(*s) for s in samples]))


def cells():
    """(row, kind, remedy), where the remedy is None if the tool works."""
    page = (Path(__file__).parents[1] / "docs/pytorch-tools.md").read_text()
    lines = [line.strip("|").split("|") for line in page.splitlines() if line.startswith("| ")]
    (_, *columns), *rows = ([cell.strip() for cell in line] for line in lines)
    assert columns == list(KINDS)
    assert sorted(row[0].replace("`", "") for row in rows) == sorted(TOOLS)
    for name, *texts in rows:
        row = dict(zip(columns, texts, strict=True))
        for column, kinds in KINDS.items():
            for kind in kinds:
                text = row[kind.split()[0].capitalize()] if row[column] == "Same" else row[column]
                remedy = None if text == "Works" else re.fullmatch("Raises: .*?`(.+)`.*", text)[1]
                marks = [pytest.mark.extended] if "onnx" in name else []
                yield pytest.param(name.replace("`", ""), kind, remedy, marks=marks)


@pytest.mark.parametrize(("row", "kind", "remedy"), list(cells()))
def test_each_tool_does_what_the_table_says(row, kind, remedy, tmp_path):
    if "onnx" in row:
        pytest.importorskip("onnxruntime")
    if kind == "sharded" or row.startswith(("DistributedDataParallel", "fully_shard")):
        ranks.run(2, check_cell, row, kind, remedy, tmp_path)
    else:
        check_cell(row, kind, remedy, tmp_path)


def check_cell(row, kind, remedy, folder):
    model = build(kind)
    apply = functools.partial(TOOLS[row], model=model, twin=Twin(model), kind=kind, folder=folder)
    if remedy is None:
        apply()
        return
    before = parameters_of(model)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=re.escape(remedy)):
        apply()
    assert_close(parameters_of(model), before, atol=0, rtol=0)


def parameters_of(model):
    state = jagrec.full_state_dict(model)
    found = [state[name] for name, _ in model.named_parameters()]
    return [value.full_tensor() if hasattr(value, "full_tensor") else value for value in found]
