"""Exchanges between the CPU ranks of one host, through memory that they share.

gloo sends these over TCP, at a twentieth of the speed of a copy. Here a rank copies its message
into a mapping that its peer also has, and says so on a Unix socket. A peer that dies
closes that socket, and one that freezes leaves it silent. The system calls also order the writes
before the reads, on Arm too. Only Linux has all the parts; elsewhere `connect` returns None.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_WORD = struct.Struct("<q")
_LEAST_SLOT_BYTES = 1 << 16
_CONNECT_SECONDS = 30
_CLOSE_ON_EXEC = 1


class SizeMismatch(Exception):
    """A peer sent a message of another size than this rank expected."""


class PeerFailure(Exception):
    """These ranks have left the job, or have not answered within the timeout."""

    def __init__(self, ranks: list[int], has_left: bool) -> None:
        self.ranks, self.has_left = ranks, has_left


class _Link:
    """The connection to one peer.

    Messages alternate between two slots. By the time one is written again, the peer has sent the
    notice of the exchange in between, and so has finished reading it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._outboxes = [np.empty(0, np.uint8)] * 2
        self._inboxes = [np.empty(0, np.uint8)] * 2
        self._slot = 0

    def send(self, message: np.ndarray) -> None:
        self._slot ^= 1
        descriptors = []
        try:
            if len(message) > len(self._outboxes[self._slot]):
                descriptors.append(_new_memory())
                os.ftruncate(descriptors[0], max(len(message) * 9 // 8, _LEAST_SLOT_BYTES))
                self._outboxes[self._slot] = _map(descriptors[0])
            self._outboxes[self._slot][: len(message)] = message
            notice = [_WORD.pack(len(message))]
            with contextlib.suppress(ConnectionError):  # `receive` reports it.
                if descriptors:
                    socket.send_fds(self.socket, notice, descriptors)
                else:
                    self.socket.sendmsg(notice)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self, buffer: np.ndarray) -> bool:
        """Copy the peer's message into `buffer`. Return False if the peer has gone."""
        try:
            notice, descriptors, _, _ = socket.recv_fds(self.socket, _WORD.size, 1)
        except ConnectionError:
            return False
        for descriptor in descriptors:
            self._inboxes[self._slot] = _map(descriptor)
            os.close(descriptor)
        if notice and _WORD.unpack(notice)[0] != len(buffer):
            raise SizeMismatch
        if notice:
            buffer[:] = self._inboxes[self._slot][: len(buffer)]
        return bool(notice)


class SharedMemoryTransport:
    """This rank's links to the other ranks of its host."""

    def __init__(self, links: Mapping[int, socket.socket], timeout: float) -> None:
        self._links = {rank: _Link(connection) for rank, connection in links.items()}
        self._timeout = timeout
        self.ranks = sorted(links)

    @staticmethod
    def connect(
        me: int, others: list[int], gather: Callable[[Any], list[Any]], timeout: float
    ) -> "SharedMemoryTransport | None":
        """Link `me` to `others`. All ranks of the job call it, and get None if any fails."""
        links: dict[int, socket.socket] = {}
        # Anyone on the host can list abstract addresses, so a caller has to know the secret too.
        address, secret = f"\0jagrec-{secrets.token_hex(8)}", secrets.token_bytes(16)
        with contextlib.ExitStack() as stack:
            listener = None
            with contextlib.suppress(OSError, AttributeError):
                fresh = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                os.close(_new_memory())
                fresh.bind(address)
                fresh.listen(len(others) + 1)
                fresh.settimeout(_CONNECT_SECONDS)
                listener = fresh
            addresses = gather(listener and (address, secret))
            earlier = [rank for rank in others if rank < me]
            with contextlib.suppress(OSError):
                for rank in earlier if all(addresses) else ():
                    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                    connection.connect(addresses[rank][0])
                    connection.send(addresses[rank][1] + _WORD.pack(me))
                    links[rank] = connection
            if not all(gather(all(addresses) and len(links) == len(earlier))):
                return None
            assert listener is not None
            while len(links) < len(others):
                connection, _ = listener.accept()
                with contextlib.suppress(BlockingIOError):
                    greeting = connection.recv(len(secret) + _WORD.size, socket.MSG_DONTWAIT)
                    if secrets.compare_digest(greeting[: len(secret)], secret):
                        links[_WORD.unpack(greeting[len(secret) :])[0]] = connection
        return SharedMemoryTransport(links, timeout)

    def send(self, messages: Mapping[int, np.ndarray]) -> None:
        """Send each peer its bytes. `receive` has to follow."""
        for rank, link in self._links.items():
            link.send(messages[rank])

    def receive(self, buffers: Mapping[int, np.ndarray]) -> None:
        waiting = {link.socket.fileno(): rank for rank, link in self._links.items()}
        deadline, poller = time.monotonic() + self._timeout, select.poll()
        for descriptor in waiting:
            poller.register(descriptor, select.POLLIN)
        while waiting:
            ready = poller.poll(min(max(deadline - time.monotonic(), 0) * 1000, 2**31 - 1))
            if not ready:
                raise PeerFailure(sorted(waiting.values()), has_left=False)
            arrived = [waiting.pop(descriptor) for descriptor, _ in ready]
            if gone := [rank for rank in arrived if not self._links[rank].receive(buffers[rank])]:
                raise PeerFailure(gone, has_left=True)
            for descriptor, _ in ready:
                poller.unregister(descriptor)


def _new_memory() -> int:
    """A descriptor of memory to share. Conda's Python is built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"jagrec-exchange", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
