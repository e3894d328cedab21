"""Write a portable model in each format, and load it as its users will."""

import contextlib
import importlib.util
import io
import logging
import re
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagrec.models.config import MODELS
from jagrec.serving.portable import INPUTS, OUTPUT, PortableModel
from jagrec.support.errors import InputError

Example = tuple[Tensor, Tensor, Tensor]
Loaded = Callable[[Tensor, Tensor, Tensor], Tensor]
_OPSET = 20
_AT_LEAST_TWO = re.compile(r"Runtime assertion failed for expression u\d+ >= 2 ")
MOST_EMBEDDED_BYTES = 1 << 30  # One protobuf message holds at most 2 GB.


class Format(NamedTuple):
    file: str
    write: Callable[[PortableModel, Example, Path], None]
    load: Callable[[Path], Loaded]


def check_supported(name: str, dtype: str) -> None:
    if name != "onnx":
        return
    if dtype == "bf16":
        raise InputError("--format onnx with --dtype bf16 is not supported. Use fp16 or int8.")
    for package in "onnx", "onnxscript", "onnxruntime":
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"--format onnx needs {package}. Run: pip install onnx onnxscript onnxruntime"
            )


def _exported(model: PortableModel, example: Example) -> torch.export.ExportedProgram:
    batch, ids = torch.export.Dim("batch", min=0), torch.export.Dim("ids", min=0)
    shapes = {0: batch}, {0: ids}, {1: batch}
    try:
        program = torch.export.export(model, example, dynamic_shapes=shapes)
    except Exception as error:  # The user's forward pass may raise anything on symbolic tensors.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export cannot trace the model's forward pass: {cause} It must not branch on "
            "a tensor's values or size. Use x.size(0) in place of len(x)."
        ) from error
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It names this installation's files.
            # The tracer takes the batch size for at least 2, and so any size that must equal it.
            if node.args and isinstance(text := node.args[-1], str) and _AT_LEAST_TWO.match(text):
                module.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def _write_pt2(model: PortableModel, example: Example, path: Path) -> None:
    # By way of memory, since PyTorch's own writer aborts the process if the disk is full.
    torch.export.save(_exported(model, example), archive := io.BytesIO())
    path.write_bytes(archive.getbuffer())


def _write_torchscript(model: PortableModel, example: Example, path: Path) -> None:
    """Trace it, and leave out the debug records, which name this installation's files."""
    if model.model.config.model not in MODELS:
        _exported(model, example)  # It refuses branches, of which a trace silently keeps one.
    archive = io.BytesIO(torch.jit.trace(model, example, check_trace=False).save_to_buffer())
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        for record in source.infolist():
            if record.filename.endswith(".debug_pkl"):
                continue
            copy = zipfile.ZipInfo(record.filename)
            copy.file_size = record.file_size  # It decides whether zip64 is needed.
            with source.open(record) as reader, target.open(copy, "w") as writer:
                shutil.copyfileobj(reader, writer)


def _write_onnx(model: PortableModel, example: Example, path: Path) -> None:
    program: Any = torch.onnx.export(
        _exported(model, example),
        input_names=list(INPUTS),
        output_names=[OUTPUT],
        opset_version=_OPSET,
        dynamic_shapes=({0: "batch"}, {0: "ids"}, {1: "batch"}),
        optimize=False,  # It would fold a small table's cast, and store that as float32.
        verbose=False,
    )
    for graph in program.model.graph, *program.model.functions.values():
        for node in graph.all_nodes():
            node.metadata_props.clear()
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    program.save(path, external_data=size > MOST_EMBEDDED_BYTES)


def _load_onnx(path: Path) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        named = {name: tensor.numpy() for name, tensor in zip(INPUTS, inputs, strict=True)}
        return torch.from_numpy(session.run([OUTPUT], named)[0])

    return run


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters' warnings about their internals. Their result is checked instead."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


FORMATS = {
    "pt2": Format("model.pt2", _write_pt2, lambda path: torch.export.load(path).module()),
    "torchscript": Format("model.pt", _write_torchscript, lambda path: torch.jit.load(str(path))),
    "onnx": Format("model.onnx", _write_onnx, _load_onnx),
}
