"""An HTTP client that takes little of the machine: it sends prepared bytes, and counts replies."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import httptools
import numpy as np

_MOST_CONNECTIONS, _DRAIN_SECONDS = 900, 10


class Outcome(NamedTuple):
    seconds: float
    served_ms: list[float]
    refused_ms: list[float]
    unsent: int  # Requests that were due, and for which the client had no connection.

    @property
    def rate(self) -> float:
        return len(self.served_ms) / self.seconds


def request(path: str, body: bytes | None = None) -> bytes:
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "host: 127.0.0.1"]
    lines += (
        [] if body is None else ["content-type: application/json", f"content-length: {len(body)}"]
    )
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


def closed_loop(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> Outcome:
    """Each client sends its next request when it has the last one's reply."""
    return asyncio.run(_Load(port, requests).closed(clients, seconds))


def open_loop(port: int, requests: Sequence[bytes], rate: float, seconds: float) -> Outcome:
    """Requests come at random at this rate, whatever becomes of the earlier ones."""
    return asyncio.run(_Load(port, requests).opened(rate, seconds))


class _Client(asyncio.Protocol):
    def __init__(self, on_reply: Callable[["_Client", int], None]) -> None:
        self._on_reply, self.sent = on_reply, 0.0
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._on_reply(self, self._parser.get_status_code())


class _Load:
    def __init__(self, port: int, requests: Sequence[bytes]) -> None:
        self._port, self._requests, self._until = port, itertools.cycle(requests), 0.0
        self._idle, self._ms = deque[_Client](), dict[int, list[float]]()

    async def closed(self, clients: int, seconds: float) -> Outcome:
        await self._connect(clients)
        self._until = (started := time.perf_counter()) + seconds
        while self._idle:
            self._send(self._idle.pop())
        await asyncio.sleep(seconds)
        return await self._finish(clients, started, 0)

    async def opened(self, rate: float, seconds: float) -> Outcome:
        await self._connect(_MOST_CONNECTIONS)
        gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds) + 1)
        started, unsent = time.perf_counter(), 0
        for due in (started + gaps.cumsum()).tolist():
            await asyncio.sleep(0)
            while time.perf_counter() < due:  # A timer would round the gaps to milliseconds.
                await asyncio.sleep(0)
            if self._idle:
                self._send(self._idle.pop(), due)
            else:
                unsent += 1
        return await self._finish(_MOST_CONNECTIONS, started, unsent)

    async def _connect(self, clients: int) -> None:
        connect = asyncio.get_running_loop().create_connection
        for _ in range(clients):
            self._idle.append(
                (await connect(lambda: _Client(self._note), "127.0.0.1", self._port))[1]
            )

    def _send(self, client: _Client, due: float | None = None) -> None:
        client.sent = due or time.perf_counter()
        client.transport.write(next(self._requests))

    def _note(self, client: _Client, status: int) -> None:
        self._ms.setdefault(status, []).append(1000 * ((now := time.perf_counter()) - client.sent))
        if now < self._until:
            self._send(client)
        else:
            self._idle.append(client)

    async def _finish(self, clients: int, started: float, unsent: int) -> Outcome:
        async with asyncio.timeout(_DRAIN_SECONDS):
            while len(self._idle) < clients:
                await asyncio.sleep(0.001)
        seconds = time.perf_counter() - started
        for client in self._idle:
            client.transport.close()
        if others := self._ms.keys() - {200, 503}:
            raise RuntimeError(f"the server has answered with the status {min(others)}.")
        return Outcome(seconds, self._ms.get(200, []), self._ms.get(503, []), unsent)
