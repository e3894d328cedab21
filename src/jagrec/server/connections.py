"""What uvicorn lacks for a connection: limits on headers and on clients that stall."""

import asyncio
import http
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jagrec.server.config import MOST_CONNECTIONS, MOST_HEADER_BYTES


class _Parser(HttpRequestParser):
    """Answers an offer to upgrade, as Java's client makes by default, as if it were not there.

    httptools takes what follows such headers for another protocol, so the body would be lost.
    """

    again = b""  # The headers without the offer.

    def __init__(self, protocol: Any) -> None:
        super().__init__(protocol)
        self._protocol = protocol
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's.

    def feed_data(self, data: Any) -> None:
        parser = self
        while True:
            try:
                return HttpRequestParser.feed_data(parser, data)
            except HttpParserUpgrade as upgrade:
                if not parser.again:
                    raise
                data = parser.again + data[upgrade.args[0] :]
                # The old one may take the connection for closed.
                parser = self._protocol.parser = _Parser(self._protocol)


def limited_protocol(
    seconds: float, most_connections: int = MOST_CONNECTIONS
) -> type[asyncio.Protocol]:
    """A client has this long for each whole request, and to read each reply."""

    class Limited(HttpToolsProtocol):
        _is_whole, _is_in_headers, _header_bytes = True, True, 0
        _reading: asyncio.TimerHandle | None = None
        _writing: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.parser: _Parser = _Parser(self)
            if len(self.connections) > most_connections:
                self._refuse(
                    503, f"there are {most_connections:,} connections, which is the limit."
                )
            else:
                self._reading = self.loop.call_later(seconds, self._time_out)

        def data_received(self, data: bytes) -> None:
            self._is_whole = False
            self._header_bytes += len(data)
            super().data_received(data)
            if self._is_in_headers and self._header_bytes > MOST_HEADER_BYTES:
                self._refuse_headers()
            elif not self._is_whole and self._reading is None:
                self._reading = self.loop.call_later(seconds, self._time_out)

        def on_message_begin(self) -> None:
            self._is_whole = False
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            is_large = self._header_bytes > MOST_HEADER_BYTES  # Or the body came with them.
            self._is_in_headers = False
            if (
                is_large
                and len(self.url) + sum(len(a + b) for a, b in self.headers) > MOST_HEADER_BYTES
            ):
                self._refuse_headers()
                raise ValueError  # It ends the parsing.
            if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
                kept = [b": ".join(pair) for pair in self.headers if pair[0] != b"upgrade"]
                version = b"HTTP/" + self.parser.get_http_version().encode()
                first = b" ".join([self.parser.get_method(), self.url, version])
                self.parser.again = b"\r\n".join([first, *kept, b"", b""])
                return
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            if self.parser.again:
                return
            self._is_whole, self._is_in_headers, self._header_bytes = True, True, 0
            self._reading = _cancel(self._reading)
            super().on_message_complete()

        def send_400_response(self, msg: str) -> None:
            self._refuse(400, "the request is not HTTP.")

        def pause_writing(self) -> None:
            self._writing = self.loop.call_later(seconds, self.transport.abort)
            super().pause_writing()

        def resume_writing(self) -> None:
            self._writing = _cancel(self._writing)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._reading, self._writing = _cancel(self._reading), _cancel(self._writing)
            super().connection_lost(exc)

        def _time_out(self) -> None:
            self._refuse(408, f"the request took over {seconds:g} s to arrive, which is the limit.")

        def _refuse_headers(self) -> None:
            self._refuse(
                431, f"the headers are over {MOST_HEADER_BYTES:,} bytes, which is the limit."
            )

        def _refuse(self, status: int, message: str) -> None:
            is_answered = not self._is_in_headers and self.cycle and self.cycle.response_started
            if not (self.transport.is_closing() or is_answered):
                body = to_json({"error": message})
                lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}", "connection: close"]
                lines += ["content-type: application/json", f"content-length: {len(body)}"]
                lines += ["retry-after: 1"] if status == 503 else []
                self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
            self.transport.close()

    return Limited


def _cancel(timer: asyncio.TimerHandle | None) -> Any:
    if timer:
        timer.cancel()
