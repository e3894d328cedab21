"""Answer a call's requests to id maps, here or at the ranks that hold their buckets.

Sharded, raw ids go to their buckets and rows come back, before the look-up. So a map needs no
particular plan for its table, and every rank learns which rows to reset.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.sharded.moving import copy_table, geometry_of
from jagrec.idmaps.base import Answer, IdMap, Request, answer_requests
from jagrec.planning.grids import Grid
from jagrec.support.devices import constant, fetch, upload
from jagrec.tables.sharded import Sharded


def remap(
    requests: Sequence[Request], ids: Tensor, comm: Communicator
) -> tuple[Tensor, list[Answer]]:
    """Return `ids` with rows in the place of the requests' runs, and all ranks' joint answers."""
    rows = ids.clone()
    if comm.size > 1:
        answers, queries = _remap_across(requests, ids, rows, comm)
    else:
        answers = answer_requests(requests, ids, rows)
        queries = [sum(end - start for _, start, end in request.runs) for request in requests]
    for request, answer, count in zip(requests, answers, queries, strict=True):
        if request.writes:
            request.map.record(answer, count)
    return rows, answers


def shard_maps(maps: Sequence[IdMap], comm: Communicator, device: torch.device) -> None:
    """Leave each rank a range of each map's buckets, as the first rank with any ids has them."""
    for id_map, holders in zip(maps, _assign_buckets(maps, comm.size)[0], strict=True):
        are_empty = comm.all_gather_object(id_map.is_empty())
        source = None if all(are_empty) else are_empty.index(False)
        state = id_map.state_dict() if comm.rank == source else {}
        with comm.fail_together("allocating the id maps"):
            id_map.reallocate(device, holders if comm.size > 1 else None, comm.rank)
        if comm.size > 1:
            _describe_shards(id_map, comm)
        if source is not None:
            buffers = dict(id_map.named_buffers())
            for name, buffer in buffers.items():
                copy_table(comm, state.pop(name, None), buffer, source)
            id_map.load_state_dict(buffers | comm.all_gather_object(state)[source])


def _describe_shards(id_map: IdMap, comm: Communicator) -> None:
    """Tell each buffer where its other shards are, for a state_dict in TorchRec's format."""
    buffers = [buffer for buffer in id_map.buffers() if isinstance(buffer, Sharded)]
    for buffer, geometry in zip(buffers, geometry_of(comm, buffers), strict=True):
        held = [(at[0], rank) for rank, pieces in enumerate(geometry) for at, _ in pieces]
        cuts = (*(row for row, _ in held), len(buffer))
        buffer.ranks, buffer.grid = comm, Grid(cuts, (0, 1), tuple((rank,) for _, rank in held))


def bytes_of_fullest(maps: Sequence[IdMap], size: int) -> int:
    """Return the most bytes that these maps take on any of `size` ranks."""
    return int(_assign_buckets(maps, size)[1].max())


def _assign_buckets(maps: Sequence[IdMap], size: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the rank of each map's buckets, ascending, and the bytes of each rank."""
    loads, assigned = np.zeros(size, np.int64), []
    for id_map in maps:
        buckets = id_map.buckets()
        holders = np.sort(loads.argsort(kind="stable")[:buckets])
        assigned.append(holders[np.arange(buckets) * len(holders) // buckets])
        loads += np.bincount(assigned[-1], minlength=size) * id_map.bucket_bytes()
    return assigned, loads


def _remap_across(
    requests: Sequence[Request], ids: Tensor, rows: Tensor, comm: Communicator
) -> tuple[list[Answer], list[int]]:
    runs = [(m, *run) for m, request in enumerate(requests) for run in request.runs]
    places, sent = _by_holder([(requests[m].map, a, b) for m, _, a, b in runs], ids, comm)
    mine = [[r.now >> 31, r.now & 2**31 - 1, len(r.pinned), r.writes] for r in requests]
    header = np.hstack([sent, np.tile(np.ravel(mine), (comm.size, 1))])
    received, metadata = np.hsplit(comm.sync("mapping ids", header), [len(runs)])
    high, low, pins, writes = metadata.reshape(comm.size, len(requests), -1).transpose(2, 0, 1)
    if (writes != writes[0]).any():
        raise ValueError("the ranks disagree on which id maps train. Set the mode on all ranks.")
    arrived = ids.new_empty(int(received.sum()))
    comm.all_to_all("ids", ids[places], sent.sum(1), arrived, received.sum(1))

    pinned = _all_gather(comm, [request.pinned for request in requests], pins)
    here = [
        request._replace(runs=[], now=int(now), pinned=held.sort().values)
        for request, now, held in zip(requests, (high << 31 | low).max(0), pinned, strict=True)
    ]
    ends = received.cumsum().tolist()
    for (m, feature, _, _), start, end in zip(runs * comm.size, [0, *ends], ends, strict=False):
        here[m].runs.append((feature, start, end))
    found = torch.empty_like(arrived)
    with comm.fail_together("answering for the id maps"):
        answers = answer_requests(here, arrived, found)
    returned = ids.new_empty(len(places))
    comm.all_to_all("ids", found, received.sum(1), returned, sent.sum(1))
    rows[places] = returned
    if not writes.any():
        return answers, [0] * len(answers)

    asked = [sum(end - start for _, start, end in request.runs) for request in here]
    figures = [
        [*a.counts, n, len(a.changed), a.backlog, a.top]
        for a, n in zip(answers, asked, strict=True)
    ]
    everyone = comm.sync("counting outcomes", np.ravel(figures)).reshape(-1, *np.shape(figures))
    counts, (queries, changes, *most) = everyone[..., :-4], np.moveaxis(everyone[..., -4:], 2, 0)
    changed = [upload(answer.changed, ids.device) for answer in answers]
    arrays = [part.numpy() for part in fetch(*_all_gather(comm, changed, changes))]
    answers = list(map(Answer, counts.sum(0), arrays, *(one.max(0).tolist() for one in most)))
    return answers, queries.sum(0).tolist()


def _by_holder(
    runs: Sequence[tuple[IdMap, int, int]], ids: Tensor, comm: Communicator
) -> tuple[Tensor, np.ndarray]:
    """Return the ids' places, ordered by holder and then by run; and [ranks, runs] counts."""
    keys, places = [], []
    for number, (id_map, start, end) in enumerate(runs):
        assert id_map.holders is not None
        holders = constant(id_map.holders.numpy(), ids.device)[ids[start:end] % id_map.buckets()]
        if not id_map.bucket_bytes():  # Any rank can hash.
            holders.fill_(comm.rank)
        keys.append(holders * len(runs) + number)
        places.append(torch.arange(start, end, device=ids.device))
    joined, order = torch.cat(keys).sort(stable=True)
    bounds = torch.searchsorted(joined, torch.arange(comm.size * len(runs) + 1, device=ids.device))
    return torch.cat(places)[order], fetch(bounds.diff())[0].view(comm.size, -1).numpy()


def _all_gather(comm: Communicator, parts: list[Tensor], counts: np.ndarray) -> list[Tensor]:
    """Return each part joined over the ranks. `counts` has their lengths, as [ranks, parts]."""
    if not counts.any():
        return parts
    mine, everyone = torch.cat(parts), parts[0].new_empty(int(counts.sum()))
    sent = np.full(comm.size, len(mine))
    comm.all_to_all("ids", mine.repeat(comm.size), sent, everyone, counts.sum(1))
    pieces = everyone.split(counts.ravel().tolist())
    return [torch.cat(pieces[i :: len(parts)]) for i in range(len(parts))]
