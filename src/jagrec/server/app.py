"""The routes. They take the body from the guard, since the model is what checks a row."""

from importlib import resources
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from jagrec.server import inference_protocol, openapi
from jagrec.server.guard import BODY, Guard
from jagrec.server.replies import Refusal, json_reply, object_in, validated
from jagrec.server.retrieval import Recommend, Similar
from jagrec.server.service import Service
from jagrec.support.errors import quoted, suggest
from jagrec.support.version import __version__

_PAGE = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_PAGE["/page.css"] = "page.css", "text/css"
_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_LONGEST_SEARCH = 200


def make_app(service: Service, key: str | None, is_local: bool) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_own_routes(app, service)
    _add_inference_protocol(app, service)
    _add_operations(app, service, key is not None)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        if refusal.status == 422 and request.scope["path"].startswith("/v2/"):
            refusal.status = 400  # As the protocol has it.
        return refusal.reply()

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail.lower()}. /openapi.json has the routes."
        return json_reply({"error": message}, error.status_code, error.headers)

    return Guard(app, service, key, is_local)


def _add_own_routes(app: FastAPI, service: Service) -> None:
    @app.post("/predict")
    async def predict(request: Request) -> Response:
        """Score rows."""
        body = _fields(request, "rows")
        scores, versions = await service.predict(body.get("rows"))
        return json_reply({"predictions": scores.tolist(), **versions})

    @app.post("/rank")
    async def rank(request: Request) -> Response:
        """Order candidates that share a context, the best first. `scores` follows `order`."""
        body = _fields(request, "context", "candidates")
        context, rows = body.get("context", {}), body.get("candidates")
        if type(context) is not dict:
            raise Refusal(
                422, "'context' has to be an object, with the columns that all rows share."
            )
        if type(rows) is list:
            service.check_size("candidates", len(rows))
            service.check_spread(context, len(rows))
            rows = [context | row if type(row) is dict else row for row in rows]
        scores, versions = await service.predict(rows, "candidates")
        order = np.argsort(-(scores if scores.ndim == 1 else scores[:, 0]), kind="stable")
        return json_reply({"order": order.tolist(), "scores": scores[order].tolist(), **versions})

    @app.post("/recommend")
    async def recommend(request: Request) -> Response:
        """List the best items for a user or a history."""
        service.lister()
        (found,), versions = await service.recommend(
            [validated(Recommend, object_in(request.scope[BODY]))]
        )
        return json_reply(found.as_json() | versions)

    @app.post("/similar")
    async def similar(request: Request) -> Response:
        """List the items that are most like one."""
        service.lister()
        (found,), versions = await service.similar(
            validated(Similar, object_in(request.scope[BODY]))
        )
        return json_reply(found.as_json() | versions)

    @app.get("/users", operation_id="users")
    @app.get("/items", operation_id="items")
    async def search(request: Request, q: str = "") -> Response:
        """List up to 20 that have `q` in their id or title, those with the most events first."""
        (found,), versions = await service.search(request.scope["path"][1:], q[:_LONGEST_SEARCH])
        return json_reply(found | versions)

    @app.get("/model")
    async def model() -> Response:
        """Describe what is served."""
        about: dict[str, Any] = {"name": service.config.name, "versions": service.versions}
        if ranking := service.ranking:
            about["ranking"] = {
                "labels": ranking.labels,
                "columns": [c._asdict() for c in ranking.inputs],
            }
        if retrieval := service.retrieval:
            about["retrieval"] = {"user": retrieval.user, "item": retrieval.item}
        return json_reply(about)


def _add_inference_protocol(app: FastAPI, service: Service) -> None:
    def check(request: Request) -> str | None:
        name, version = map(request.path_params.get, ("name", "version"))
        if name != service.config.name:
            raise Refusal(
                404, f"there is no model {quoted(str(name))}. It is '{service.config.name}'."
            )
        if version not in (None, current := next(iter(service.versions.values()))):
            raise Refusal(404, f"the model is now at version {current}.")
        return version

    @app.get("/v2")
    async def server_metadata() -> Response:
        return json_reply(
            {"name": "jagrec", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    @app.get("/v2/health/live")
    async def live() -> Response:
        return json_reply({"live": True})

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        return json_reply({"ready": True})

    @app.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
    @app.get("/v2/models/{name}")
    async def model_metadata(request: Request, name: str) -> Response:
        check(request)
        return json_reply(inference_protocol.metadata(service))

    @app.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
    @app.get("/v2/models/{name}/ready")
    async def model_ready(request: Request, name: str) -> Response:
        check(request)
        return json_reply({"name": name, "ready": True})

    @app.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
    @app.post("/v2/models/{name}/infer")
    async def infer(request: Request, name: str) -> Response:
        length = request.headers.get(inference_protocol.HEADER_LENGTH)
        return await inference_protocol.infer(service, request.scope[BODY], length, check(request))


def _add_operations(app: FastAPI, service: Service, has_key: bool) -> None:
    @app.get("/health")
    async def health() -> Response:
        """The server listens only once its models are warm."""
        return json_reply({"status": "ready", "version": next(iter(service.versions.values()))})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        text = service.metrics.text(service.versions)
        return Response(text, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})

    @app.get("/openapi.json", include_in_schema=False)
    async def schema() -> Response:
        return json_reply(openapi.document(app, service, has_key))

    files = {
        path: resources.files("jagrec.server").joinpath(name).read_bytes()
        for path, (name, _) in _PAGE.items()
    }

    async def page(request: Request) -> Response:
        path = request.scope["path"]
        return Response(files[path], 200, {"Content-Security-Policy": _POLICY}, _PAGE[path][1])

    for path in _PAGE:
        app.get(path, include_in_schema=False)(page)


def _fields(request: Request, *names: str) -> dict[str, Any]:
    body = object_in(request.scope[BODY])
    for name in body:
        if name not in names:
            raise Refusal(422, f"there is no field {quoted(name)}. {suggest(name, names)}")
    return body
