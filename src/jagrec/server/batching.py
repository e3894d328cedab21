"""Answer the requests that are waiting with one call of the model. None waits for others."""

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from jagrec.data.reading.bad_rows import BadRowError
from jagrec.server.metrics import Metrics
from jagrec.server.replies import busy

# It takes the items of several requests end to end, and returns an answer for each and a version.
Call = Callable[[list[Any]], tuple[Sequence[Any], dict[str, str]]]
_MOST_ITEMS, _MOST_INLINE_ITEMS = 4096, 256
_MOST_INLINE_SECONDS, _LONGEST_WAIT = 0.02, 1.0
_TURNS_A_REQUEST, _MOST_READING_SECONDS = 2, 0.01  # From its socket to its route.


class _Job(NamedTuple):
    call: Call
    group: Hashable  # Jobs of one call and one group can go together. None goes alone.
    items: list[Any]
    answer: asyncio.Future[Any]
    arrived: float


class Batcher:
    """Makes one call at a time. Requests that arrive during it make the next batch.

    A short call runs in the event loop, where it need not share the GIL. A long one gets a thread,
    so that the loop can go on refusing what is too much.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._jobs, self._metrics = deque[_Job](), metrics
        self._thread = ThreadPoolExecutor(1, "jagrec-model")
        self._worker: asyncio.Task[None] | None = None
        self._seconds: dict[Call, float] = {}  # That its last batch took.

    def check_room(self) -> None:
        if self._jobs and time.perf_counter() - self._jobs[0].arrived > _LONGEST_WAIT:
            raise busy("requests have been waiting for over a second.")

    def submit(self, call: Call, group: Hashable, items: list[Any]) -> asyncio.Future[Any]:
        """The future gets this request's part of what `call` returns, or its own error."""
        loop = asyncio.get_running_loop()
        self._jobs.append(
            job := _Job(call, group, items, loop.create_future(), time.perf_counter())
        )
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return job.answer

    async def _work(self) -> None:
        while self._jobs:
            await self._take_in_what_has_arrived()
            jobs, size = self._next_batch()
            call, started = jobs[0].call, time.perf_counter()
            self._metrics.batch_size.observe(size)
            parts = [job.items for job in jobs]
            if size <= _MOST_INLINE_ITEMS and self._seconds.get(call, 1) < _MOST_INLINE_SECONDS:
                answers = answered(call, parts)
            else:
                answers = await asyncio.wrap_future(self._thread.submit(answered, call, parts))
            self._seconds[call] = time.perf_counter() - started
            for job, answer in zip(jobs, answers, strict=True):
                if job.answer.done():  # Its task was cancelled.
                    continue
                if isinstance(answer, Exception):
                    job.answer.set_exception(answer)
                else:
                    job.answer.set_result(answer)

    async def _take_in_what_has_arrived(self) -> None:
        """Let the loop go round while that brings requests. Idle, that takes microseconds."""
        count, deadline = 0, time.perf_counter() + _MOST_READING_SECONDS
        while count < len(self._jobs) and time.perf_counter() < deadline:
            count = len(self._jobs)
            for _ in range(_TURNS_A_REQUEST):
                await asyncio.sleep(0)

    def _next_batch(self) -> tuple[list[_Job], int]:
        first = self._jobs.popleft()
        jobs, size, others = [first], len(first.items), deque[_Job]()
        for job in self._jobs:
            fits = first.group is not None and size + len(job.items) <= _MOST_ITEMS
            if fits and job.group == first.group and job.call == first.call:
                jobs.append(job)
                size += len(job.items)
            else:
                others.append(job)
        self._jobs = others
        return jobs, size


def answered(call: Call, parts: list[list[Any]]) -> list[Any]:
    """Return each part's answers and version, or the error that it gets by itself."""
    bounds = [0, *accumulate(map(len, parts))]
    try:
        answers, versions = call([item for part in parts for item in part])
    except Exception as error:
        if len(parts) == 1:
            return [error]
        lines = error.lines if isinstance(error, BadRowError) else ()
    else:
        return [(answers[a:b], versions) for a, b in pairwise(bounds)]
    # The parts with bad rows go alone, if those are known. Otherwise each half is tried.
    bad = {bisect.bisect_right(bounds, line) - 1 for line in lines} & set(range(len(parts)))
    groups = [[i] for i in bad] or [list(range(len(parts) // 2))]
    groups.append(sorted(set(range(len(parts))).difference(*groups)))
    found: dict[int, Any] = {}
    for group in filter(None, groups):
        found |= zip(group, answered(call, [parts[i] for i in group]), strict=True)
    return [found[i] for i in range(len(parts))]
