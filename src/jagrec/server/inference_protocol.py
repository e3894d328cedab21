"""The Open Inference Protocol over HTTP, with the binary tensors of its extension."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictBool, StrictInt
from pydantic_core import to_json
from starlette.responses import Response

from jagrec.server.config import MOST_UNUSED_INPUTS
from jagrec.server.replies import Refusal, json_reply, object_in, validated
from jagrec.server.retrieval import Recommend
from jagrec.server.service import Service
from jagrec.support.errors import quoted

HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"BOOL": "?", "FP16": "<f2", "BF16": "<u2", "FP32": "<f4", "FP64": "<f8"}
_DTYPES |= {
    f"{kind}{8 * size}": f"<{kind[0].lower()}{size}"
    for kind in ("INT", "UINT")
    for size in (1, 2, 4, 8)
}
_OPTIONS, _MOST_LISTED = ("top", "seen"), 1 << 18
Size = Annotated[StrictInt, Field(ge=0)]


class _Parameters(BaseModel, extra="allow"):
    binary_data_size: Size | None = None
    binary_data: StrictBool | None = None
    binary_data_output: StrictBool = False


class _Output(BaseModel):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: Annotated[list[Size], Field(min_length=1, max_length=2)]
    datatype: str
    data: list[Any] | None = None


class Inference(BaseModel):
    """A tensor for each column, with a row of it for each row to score."""

    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: Annotated[list[_Input], Field(min_length=1)]
    outputs: list[_Output] = []


def metadata(service: Service) -> dict[str, Any]:
    def tensor(name: str, datatype: str, *shape: int) -> dict[str, Any]:
        return {"name": name, "datatype": datatype, "shape": [-1, *shape]}

    if service.retrieval:
        inputs = [tensor("user", "BYTES")]
        outputs = [tensor("items", "BYTES", -1), tensor("scores", "FP32", -1)]
    else:
        ranking, types = service.scorer(), {"number": "FP64", "vector": "FP32"}
        inputs = [
            tensor(one.name, types.get(one.kind, "BYTES"), *[one.dim] * (one.kind == "vector"))
            for one in ranking.inputs
            if one.is_required
        ]
        outputs = [tensor(name, "FP32") for name in ranking.outputs]
    about = {"name": service.config.name, "versions": [*service.versions.values()][:1]}
    return about | {"platform": "jagrec", "inputs": inputs, "outputs": outputs}


async def infer(
    service: Service, body: bytes, header_length: str | None, version: str | None
) -> Response:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 20):
        raise Refusal(400, f"{HEADER_LENGTH} is no number.")
    end = len(body) if header_length is None else int(header_length)
    request = validated(Inference, object_in(body[:end]))
    known = [one["name"] for one in metadata(service)["outputs"]]
    most = MOST_UNUSED_INPUTS + len(service.ranking.inputs if service.ranking else ())
    if len(request.inputs) > most:  # One of width 0 costs the client nothing, and us its rows.
        raise Refusal(413, f"there are {len(request.inputs):,} inputs, and the limit is {most:,}.")
    for output in request.outputs:
        if output.name not in known:
            raise Refusal(400, f"there is no output {quoted(output.name)}. Choose from {known}.")
    columns = dict(_columns(service, request.inputs, memoryview(body)[end:]))
    if len(columns) < len(request.inputs) or len(set(map(len, columns.values()))) > 1:
        raise Refusal(400, "the inputs need distinct names, and the same first dimension.")
    outputs, versions = await (_lists if service.retrieval else _scores)(service, request, columns)
    if version not in (None, versions["version"]):
        raise Refusal(404, f"the model is now at version {versions['version']}.")
    described, blobs = list[dict[str, Any]](), []
    for output in request.outputs or [_Output(name=name) for name in outputs]:
        values, is_binary = outputs[output.name], output.parameters.binary_data
        kind = "BYTES" if values.dtype == object else "FP32"
        described.append({"name": output.name, "datatype": kind, "shape": list(values.shape)})
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            texts = (text.encode() for text in values.flat)
            parts = [len(t).to_bytes(4, "little") + t for t in texts] if kind == "BYTES" else []
            blobs.append(b"".join(parts) if kind == "BYTES" else values.astype("<f4").tobytes())
            described[-1]["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            described[-1]["data"] = values.ravel().tolist()
    reply: dict[str, Any] = {
        "model_name": service.config.name,
        "model_version": versions["version"],
    }
    if "ranker_version" in versions:
        reply["parameters"] = {"ranker_version": versions["ranker_version"]}
    content = reply | ({} if request.id is None else {"id": request.id}) | {"outputs": described}
    if not blobs:
        return json_reply(content)
    head = to_json(content, inf_nan_mode="null")
    return Response(
        head + b"".join(blobs), 200, {HEADER_LENGTH: str(len(head))}, "application/octet-stream"
    )


async def _scores(service: Service, _: Inference, columns: dict[str, list[Any]]) -> Any:
    """A column of one value for each row may have a second dimension of 1."""
    lists = {one.name for one in service.scorer().inputs if one.kind == "vector"}
    for name, cells in columns.items():
        if name not in lists and cells and isinstance(cells[0], list) and len(cells[0]) == 1:
            columns[name] = [cell[0] for cell in cells]
    names = service.scorer().outputs
    rows = [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]
    scores, versions = await service.predict(rows)
    return dict(zip(names, scores.reshape(len(rows), len(names)).T, strict=True)), versions


async def _lists(service: Service, request: Inference, columns: dict[str, list[Any]]) -> Any:
    """Short histories and lists are padded with empty texts, and scores with NaN."""
    if list(columns) not in (["user"], ["history"]) or not any(columns.values()):
        raise Refusal(400, "give one input with at least one row: 'user', or 'history'.")
    ((name, cells),), given = columns.items(), request.parameters.model_extra or {}
    cells = [cell if isinstance(cell, list) else [cell] for cell in cells]
    if name == "user" and len(cells[0]) != 1:
        raise Refusal(400, "'user' has one id for each row.")
    options = {key: given[key] for key in _OPTIONS if key in given}
    asked = [cell[0] if name == "user" else [one for one in cell if one != ""] for cell in cells]
    requests = [validated(Recommend, {name: one, **options}) for one in asked]
    if len(requests) * requests[0].top > _MOST_LISTED:
        raise Refusal(413, f"the lists would have over {_MOST_LISTED:,} items, which is the limit.")
    found, versions = await service.recommend(requests)
    shape = len(found), requests[0].top
    items, scores = np.full(shape, "", object), np.full(shape, np.nan, np.float32)
    for row, one in enumerate(found):
        items[row, : len(one.items)], scores[row, : len(one.items)] = (
            [*map(str, one.items)],
            one.scores,
        )
    return {"items": items, "scores": scores}, versions


def _columns(
    service: Service, inputs: list[_Input], rest: memoryview
) -> Iterator[tuple[str, list[Any]]]:
    for tensor in inputs:
        name, size, (rows, *width) = (
            quoted(tensor.name),
            tensor.parameters.binary_data_size,
            tensor.shape,
        )
        service.check_size(tensor.name, rows)
        if tensor.datatype not in (*_DTYPES, "BYTES"):
            raise Refusal(400, f"input {name} has the unknown datatype {quoted(tensor.datatype)}.")
        if size is not None:
            try:
                values = _decoded(rest[:size], tensor.datatype) if size <= len(rest) else None
            except ValueError:
                values = None
            rest = rest[size:]
        else:
            values = [v for one in tensor.data or () for v in (one if type(one) is list else [one])]
        if values is None or len(values) != math.prod(tensor.shape):
            raise Refusal(
                400, f"input {name} does not have the {tensor.datatype} values of its shape."
            )
        step = width[0] if width else 0
        yield (
            tensor.name,
            [values[i * step : (i + 1) * step] for i in range(rows)] if width else values,
        )
    if len(rest):
        raise Refusal(400, f"{len(rest):,} bytes of the body belong to no input.")


def _decoded(data: memoryview, datatype: str) -> list[Any] | None:
    if datatype != "BYTES":
        values = np.frombuffer(data, _DTYPES[datatype])
        return ((values.astype("<u4") << 16).view("<f4") if datatype == "BF16" else values).tolist()
    texts, at = [], 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        texts.append(str(data[at + 4 : end], "utf-8"))
        at = end
    return texts if at == len(data) else None
