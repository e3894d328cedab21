"""Answer a call's requests to id maps, here or at the ranks that hold their buckets.

Sharded, raw ids go to their buckets and rows come back, before the look-up. So a map needs no
particular plan for its table, and every rank learns which rows to reset.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.sharded.moving import spread
from jagrec.idmaps.base import Answer, IdMap, Request
from jagrec.kernels.slots import OUTCOMES
from jagrec.support import torch_compat


def remap(
    requests: Sequence[Request], ids: Tensor, ranks: Communicator
) -> tuple[Tensor, list[Answer]]:
    """`ids` with rows in the place of the requests' runs, and the answers of all ranks together."""
    rows = ids.clone()
    if ranks.size > 1:
        answers, queries = _remap_across(requests, ids, rows, ranks)
    else:
        answers = _answer(requests, ids, rows)
        queries = [sum(end - start for _, start, end in request.runs) for request in requests]
    for request, answer, count in zip(requests, answers, queries, strict=True):
        if request.writes:
            request.map._note(answer, count)
    return rows, answers


def spread_buckets(maps: Sequence[IdMap], ranks: Communicator, device: torch.device) -> None:
    """Collective. Each rank keeps a run of buckets, as the first rank that has any holds them."""
    for id_map, of_bucket in zip(maps, _deal(maps, ranks.size)[0], strict=True):
        sources = ranks.gather(id_map.device.type != "meta" and bool(id_map._tally.any()))
        source = sources.index(True) if any(sources) else None
        before = dict(torch_compat.buffers_of(id_map))
        extras = ranks.gather(id_map._extras() if ranks.rank == source else None)[source or 0]
        if ranks.size > 1:
            id_map._held = range(*of_bucket.searchsorted([ranks.rank, ranks.rank + 1]).tolist())
            id_map._held = id_map._held if id_map._STATE else range(1)
            id_map._ranks = torch.from_numpy(of_bucket)
        with ranks.together("allocating the id maps"):
            id_map._allocate(device)
        if source is not None:
            for name, whole in before.items():
                spread(ranks, source, whole, id_map.get_buffer(name))
            id_map._load_extras(extras)


def bytes_of_fullest(maps: Sequence[IdMap], size: int) -> int:
    """At most what these maps take on one of so many ranks."""
    return int(_deal(maps, size)[1].max())


def _deal(maps: Sequence[IdMap], size: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The rank of each map's buckets, ascending, and the bytes of each rank."""
    loads, dealt = np.zeros(size, np.int64), []
    for id_map in maps:
        count = min(id_map._buckets, size)
        holders = np.sort(loads.argsort(kind="stable")[:count])
        dealt.append(holders[np.arange(id_map._buckets) * count // id_map._buckets])
        loads += (
            np.bincount(dealt[-1], minlength=size) * id_map._bucket_size * 8 * len(id_map._STATE)
        )
    return dealt, loads


def _answer(requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
    """Maps of one kind share their launches."""
    kinds: dict[object, list[int]] = {}
    for i, request in enumerate(requests):
        if request.map._held:
            kinds.setdefault((type(request.map), getattr(request.map, "_backend", "")), []).append(
                i
            )
    answers = [Answer(np.zeros(len(OUTCOMES), np.int64), np.empty(0, np.int64))] * len(requests)
    for members in kinds.values():
        found = requests[members[0]].map._answer([requests[i] for i in members], ids, rows)
        for i, answer in zip(members, found, strict=True):
            answers[i] = answer
    return answers


def _remap_across(
    requests: Sequence[Request], ids: Tensor, rows: Tensor, ranks: Communicator
) -> tuple[list[Answer], list[int]]:
    runs = [(m, *run) for m, request in enumerate(requests) for run in request.runs]
    places, sent = _by_holder([(requests[m].map, a, b) for m, _, a, b in runs], ids, ranks)
    mine = [[r.now >> 31, r.now & 2**31 - 1, len(r.pinned), r.writes] for r in requests]
    header = np.hstack([sent, np.tile(np.ravel(mine), (ranks.size, 1))])
    received, metadata = np.hsplit(ranks.meet("mapping ids", header), [len(runs)])
    high, low, pins, writes = metadata.reshape(ranks.size, len(requests), -1).transpose(2, 0, 1)
    if (writes != writes[0]).any():
        raise ValueError("the ranks disagree on which id maps train. Set the mode on all ranks.")
    arrived = ids.new_empty(int(received.sum()))
    ranks.exchange("ids", ids[places], sent.sum(1), arrived, received.sum(1))

    pinned = _share(ranks, [request.pinned for request in requests], pins)
    here = [
        request._replace(runs=[], now=int(now), pinned=held.unique())
        for request, now, held in zip(requests, (high << 31 | low).max(0), pinned, strict=True)
    ]
    ends = received.cumsum().tolist()
    for (m, feature, _, _), start, end in zip(runs * ranks.size, [0, *ends], ends, strict=False):
        here[m].runs.append((feature, start, end))
    found = torch.empty_like(arrived)
    with ranks.together("answering for the id maps"):
        answers = _answer(here, arrived, found)
    returned = ids.new_empty(len(places))
    ranks.exchange("ids", found, received.sum(1), returned, sent.sum(1))
    rows[places] = returned
    if not writes.any():
        return answers, [0] * len(answers)

    asked = [sum(end - start for _, start, end in request.runs) for request in here]
    figures = [
        [*a.counts, n, len(a.changed), a.backlog] for a, n in zip(answers, asked, strict=True)
    ]
    everyone = ranks.meet("counting outcomes", np.ravel(figures)).reshape(-1, *np.shape(figures))
    counts, (queries, changes, backlogs) = everyone[..., :-3], np.moveaxis(everyone[..., -3:], 2, 0)
    changed = _share(ranks, [torch.from_numpy(a.changed).to(ids.device) for a in answers], changes)
    arrays = [part.cpu().numpy() for part in changed]
    return list(map(Answer, counts.sum(0), arrays, backlogs.max(0).tolist())), queries.sum(
        0
    ).tolist()


def _by_holder(
    runs: Sequence[tuple[IdMap, int, int]], ids: Tensor, ranks: Communicator
) -> tuple[Tensor, np.ndarray]:
    """The ids' places, by the rank that answers and then by run; and [ranks, runs] counts."""
    keys, places = [], []
    for number, (id_map, start, end) in enumerate(runs):
        assert id_map._ranks is not None
        holders = id_map._ranks.to(ids.device)[ids[start:end] % id_map._buckets]
        if not id_map._STATE:  # Any rank can hash.
            holders.fill_(ranks.rank)
        keys.append(holders * len(runs) + number)
        places.append(torch.arange(start, end, device=ids.device))
    joined = torch.cat(keys)
    counts = joined.bincount(minlength=ranks.size * len(runs)).view(ranks.size, -1)
    return torch.cat(places)[joined.argsort(stable=True)], counts.cpu().numpy()


def _share(ranks: Communicator, parts: list[Tensor], counts: np.ndarray) -> list[Tensor]:
    """Each part, joined over the ranks. Their lengths are the [ranks, parts] `counts`."""
    if not counts.any():
        return parts
    mine, everyone = torch.cat(parts), parts[0].new_empty(int(counts.sum()))
    sent = np.full(ranks.size, len(mine))
    ranks.exchange("ids", mine.repeat(ranks.size), sent, everyone, counts.sum(1))
    pieces = everyone.split(counts.ravel().tolist())
    return [torch.cat(pieces[i :: len(parts)]) for i in range(len(parts))]
