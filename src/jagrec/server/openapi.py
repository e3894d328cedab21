"""/openapi.json. It is made for each request, since the model's columns may have changed."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from jagrec.server.inference_protocol import Inference
from jagrec.server.retrieval import Recommend, Similar
from jagrec.server.service import Service
from jagrec.support.version import __version__

Schema = dict[str, Any]
_REFERENCE = "#/components/schemas/{model}"
_TEXT, _ID = {"type": "string"}, {"type": ["string", "number"]}
_OF_RANKING, _OF_RETRIEVAL = ("/predict", "/rank"), ("/recommend", "/similar", "/users", "/items")


def document(app: FastAPI, service: Service, has_key: bool) -> Schema:
    found = get_openapi(
        title=f"jagrec: {service.config.name}", version=__version__, routes=app.routes
    )
    paths, schemas = found["paths"], dict[str, Schema](Error=_object(error=_TEXT))
    bodies: dict[str, tuple[Schema, Schema]] = {}

    def of_class(kind: type[BaseModel]) -> Schema:
        own = kind.model_json_schema(ref_template=_REFERENCE)
        schemas.update(own.pop("$defs", {}))
        return own

    most = service.config.max_rows
    if ranking := service.ranking:
        columns = {one.name: one.json_schema() for one in ranking.inputs}
        part = {"type": "object", "properties": columns}
        schemas["Row"] = part | {
            "required": [one.name for one in ranking.inputs if one.is_required]
        }
        score = {"type": "number"} if len(ranking.outputs) == 1 else _array({"type": "number"})
        rows, scores = (
            _array({"$ref": _REFERENCE.format(model="Row")}, maxItems=most),
            _array(score),
        )
        bodies["/predict"] = _object(rows=rows), _object(predictions=scores, version=_TEXT)
        asked = _object(context=part, candidates=_array(part, maxItems=most)) | {
            "required": ["candidates"]
        }
        bodies["/rank"] = (
            asked,
            _object(order=_array({"type": "integer"}), scores=scores, version=_TEXT),
        )
    if retrieval := service.retrieval:
        reply = _object(items=_array(_ID), scores=_array({"type": "number"}), version=_TEXT)
        reply["properties"] |= {"titles": _array(_TEXT), "source": _TEXT, "ranker_version": _TEXT}
        for path, kind, name in ("/recommend", Recommend, "user"), ("/similar", Similar, "item"):
            (own := of_class(kind))["examples"] = [{name: retrieval.examples[name], "top": 10}]
            own["properties"]["top"]["maximum"] = service.config.max_top
            bodies[path] = own, reply
        bodies["/recommend"][0]["oneOf"] = [{"required": ["user"]}, {"required": ["history"]}]
    bodies |= {
        path: (of_class(Inference), {"type": "object"}) for path in paths if path.endswith("/infer")
    }
    for path in (*(() if ranking else _OF_RANKING), *(() if retrieval else _OF_RETRIEVAL)):
        del paths[path]
    for path, (asked, reply) in bodies.items():
        paths[path]["post"]["requestBody"] = {"required": True, **_as_json(asked)}
        paths[path]["post"]["responses"]["200"] |= _as_json(reply)
    for operation in (one for methods in paths.values() for one in methods.values()):
        error = _as_json({"$ref": _REFERENCE.format(model="Error")})
        operation["responses"].pop("422", None)
        operation["responses"]["4XX"] = {"description": "The request's fault.", **error}
        operation["responses"]["503"] = {"description": "The server is busy.", **error}
        for parameter in operation.get("parameters", ()):
            if parameter["name"] == "name":
                parameter["schema"]["examples"] = [service.config.name]
    found["components"] = {"schemas": schemas}
    if has_key:
        found["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        found["security"] = [{"key": []}]
    return found


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _as_json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
