"""What every request passes first: who may ask, how much, and the count of what came of it."""

import contextlib
import hashlib
import hmac
import logging
import time
import traceback
import zlib
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jagrec.server.config import BODIES_AT_ONCE, KEY_VARIABLE, is_loopback
from jagrec.server.replies import Refusal, busy, json_reply
from jagrec.server.service import Service
from jagrec.support.settings import bytes_in

BODY = "jagrec.body"  # In the scope.
OPEN_PATHS = "/", "/page.js", "/page.css", "/health", "/v2/health/live", "/v2/health/ready"
_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_log = logging.getLogger("jagrec")


class _Body:
    """A request's body as it arrives."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self.has_more = receive, True
        self.held = 0  # The bytes of it that count against the limit.

    async def read(self) -> bytes:
        if (message := await self._receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        self.has_more = message.get("more_body", False)
        return message.get("body", b"")


class Guard:
    """ASGI middleware. It reads the whole body, so that routes never wait for a client."""

    def __init__(self, app: ASGIApp, service: Service, key: str | None, is_local: bool) -> None:
        self._app, self._service, self._is_local = app, service, is_local
        self._key = key and _digest(key.encode())
        self._most_bytes = bytes_in(service.config.max_body)
        self._own_names = {name.lower() for name in service.config.allow_host}
        self._good_host: bytes | None = None
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, body = time.perf_counter(), 0, _Body(receive)

        async def send_on(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *_HEADERS]
            await send(message)

        try:
            if reply := await self._pass_on(scope, body, receive, send_on):
                await _refuse(reply, body, send_on)
        except ClientDisconnect:
            status = 499
        except Exception as error:  # Its message may have a part of the request.
            _log.error(
                "error: %s in\n%s",
                type(error).__name__,
                "".join(traceback.format_tb(error.__traceback__)),
            )
            if not status:
                await json_reply({"error": "the server has failed."}, 500)(scope, receive, send_on)
        finally:
            route = getattr(scope.get("route"), "path", None) or _known(scope["path"])
            self._service.metrics.count_request(route, status, time.perf_counter() - started)

    async def _pass_on(
        self, scope: Scope, body: _Body, receive: Receive, send: Send
    ) -> Response | None:
        """Have the routes answer, or return a refusal. The request's room is free then."""
        is_counted = False
        try:
            headers = dict(scope["headers"])
            self._check_sender(scope, headers)
            if scope["method"] == "POST" or scope["path"] in ("/users", "/items"):
                if self._requests >= self._service.config.max_queue:
                    raise busy(f"{self._requests:,} requests are in flight, which is the limit.")
                self._service.batcher.check_room()
                self._requests, is_counted = self._requests + 1, True
                scope[BODY] = await self._read(headers, body)
            await self._app(scope, receive, send)
            return None
        except Refusal as refusal:
            return refusal.reply()
        finally:
            self._requests, self._bytes = self._requests - is_counted, self._bytes - body.held

    def _check_sender(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        """A page in the user's browser can reach loopback too: by its own name, or from afar."""
        host = headers.get(b"host", b"")
        if self._is_local and host != self._good_host:
            name = _host_in(b"//" + host)
            if not is_loopback(name) and name not in self._own_names:
                raise Refusal(
                    403, "this server answers to loopback names. --allow-host adds others."
                )
            self._good_host = host
        origin = headers.get(b"origin")
        is_foreign = origin is not None and origin.partition(b"://")[2].lower() != host.lower()
        is_foreign = is_foreign and _host_in(origin or b"") not in self._own_names
        # A link from elsewhere may lead to the page. Nothing else may be embedded or fetched.
        is_foreign |= (
            headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and scope["path"] != "/"
        )
        if is_foreign and (self._is_local or not self._key):
            raise Refusal(403, "requests from other origins are refused.")
        if self._key and scope["path"] not in OPEN_PATHS:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if (
                not hmac.compare_digest(_digest(given.strip()), self._key)
                or scheme.lower() != b"bearer"
            ):
                message = f"give the server's {KEY_VARIABLE} as 'Authorization: Bearer KEY'."
                raise Refusal(401, message, {"WWW-Authenticate": "Bearer"})

    async def _read(self, headers: dict[bytes, bytes], source: _Body) -> bytes:
        def hold(size: int) -> None:
            if size > self._most_bytes:
                limit = self._service.config.max_body
                raise Refusal(
                    413, f"the body is over {limit}, which is the limit.", {"Connection": "close"}
                )
            self._bytes, source.held = self._bytes + size - source.held, size
            if self._bytes > BODIES_AT_ONCE * self._most_bytes:
                raise busy("the requests in flight are too large.")

        if (declared := int(headers.get(b"content-length", 0))) > self._most_bytes:
            hold(declared)
        parts = []
        while source.has_more:
            parts.append(await source.read())
            hold(source.held + len(parts[-1]))
        body, encoding = b"".join(parts), headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        if encoding not in (b"gzip", b"deflate"):
            raise Refusal(415, "a body may be compressed with gzip or deflate.")
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, self._most_bytes + 1)
        except zlib.error:
            raise Refusal(400, "the body is not compressed as its Content-Encoding says.") from None
        hold(len(body))
        return body


async def _refuse(reply: Response, body: _Body, send: Send) -> None:
    """Reply at once, and then drop the rest of the body, within the client's time to send it.

    Most clients read only once they have sent all, and an earlier close would reset them.
    """
    await send(
        {"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers}
    )
    await send({"type": "http.response.body", "body": reply.body, "more_body": body.has_more})
    if body.has_more:
        with contextlib.suppress(ClientDisconnect):
            while body.has_more:
                await body.read()
        await send({"type": "http.response.body"})


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key).digest()


def _host_in(url: bytes) -> str:
    try:
        return urlsplit(url.decode("latin-1")).hostname or ""
    except ValueError:
        return ""


def _known(path: str) -> str:
    """Label a request that no route has seen. Labels have to be few."""
    return path if path in ("/predict", "/rank", "/recommend", "/similar") else "other"
