"""An approximate search with FAISS: items are clustered, and a query reads the nearest clusters.

A model stores only the centroids and each item's cluster. So it needs no file of FAISS's, and the
index follows the items' popularity when fresh events change that.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.data.arrays import bounds_of
from jagrec.data.events.histories import runs_of
from jagrec.kernels.top_k import Adjustments, Lists, top_k
from jagrec.modules.pairs import Pairs, dots
from jagrec.support.errors import InputError
from jagrec.support.sets import are_in

_MEASURED_TOP = 10
_MOST_SPARE = 64  # Candidates beyond a list's length, in case the user's own items are among them.


@dataclass(frozen=True)
class Clusters:
    centroids: np.ndarray  # [clusters, dim + 1] float32
    of_items: np.ndarray  # int64
    facts: dict[str, Any]  # "probes", "bias_scale", and what was measured.


class Index:
    def __init__(self, clusters: Clusters, vectors: Tensor, bias: Tensor) -> None:
        faiss = _faiss()
        self._vectors, self._bias, self._scale = vectors, bias, clusters.facts["bias_scale"]
        count, width = clusters.centroids.shape
        quantizer = faiss.IndexFlatIP(width)
        quantizer.add(clusters.centroids)
        self._index = faiss.IndexIVFFlat(quantizer, width, count, faiss.METRIC_INNER_PRODUCT)
        self.probes = clusters.facts["probes"]
        for items in bias.isfinite().nonzero().flatten().split(1 << 16):
            given = _extended(vectors[items], bias[items] / self._scale), items.numpy()
            arrays = *given, clusters.of_items[items.numpy()]
            self._index.add_core(len(items), *map(faiss.swig_ptr, arrays))

    def search(self, queries: Tensor, top: int, changes: Adjustments) -> Lists:
        """The items of `changes` are scored exactly. A short list is made again, exactly."""
        sizes, options = np.diff(changes.bounds), _faiss().SearchParametersIVF(nprobe=self.probes)
        extended = _extended(queries, torch.full([len(queries)], self._scale))
        wanted = top + min(int(sizes.max(initial=0)), _MOST_SPARE)
        scores, items = self._index.search(extended, wanted, params=options)
        rows, owners = np.arange(len(queries)), np.arange(len(queries)).repeat(sizes)
        keys, own = rows[:, None] << 32 | items, owners << 32 | changes.items
        is_plain = (items >= 0) & ~are_in(keys, own)
        pairs = Pairs(*map(torch.from_numpy, (changes.bounds, owners, changes.items)))
        products = dots(queries[:, None], self._vectors[:, None], pairs).numpy()[:, 0]
        of_own = products * changes.factors + changes.terms + self._bias.numpy()[changes.items]
        keys, scores = np.r_[keys[is_plain], own], np.r_[scores[is_plain], of_own]
        bits = scores.view(np.int32).astype(np.int64)  # As integers that fall as the scores rise:
        order = (keys >> 32 << 32 | np.where(bits < 0, bits + 2**32, 2**31 - 1 - bits)).argsort()
        is_short = np.bincount(keys[scores > -np.inf] >> 32, minlength=len(rows)) < top
        places = (keys[order] >> 32).searchsorted(rows)[~is_short, None] + np.arange(top)
        found = Lists(np.empty((len(rows), top), np.int64), np.empty((len(rows), top), np.float32))
        found.items[~is_short] = keys[order[places]] & 0xFFFFFFFF
        found.scores[~is_short] = scores[order[places]]
        if is_short.any():
            kept = runs_of(changes.bounds[:-1][is_short], sizes[is_short])[1]
            theirs = Adjustments(bounds_of(sizes[is_short]), *(part[kept] for part in changes[1:]))
            exact = top_k(
                queries[torch.from_numpy(is_short)], self._vectors, self._bias, top, theirs
            )
            found.items[is_short], found.scores[is_short] = exact
        return found


def build_clusters(
    vectors: Tensor, bias: Tensor, queries: Tensor, changes: Adjustments, recall: float
) -> Clusters:
    """Cluster the items, and probe as few clusters as give this recall on half of the queries.

    The recall that is recorded is that of the other half.
    """
    faiss, is_candidate = _faiss(), bias.isfinite()
    # The bias is one more dimension. It gets the weight in distances that it has in scores.
    scale = max(float(queries.square().mean().sqrt()), 1e-6)
    points = _extended(vectors, bias.nan_to_num(neginf=0) / scale)
    count = max(min(round(2 * math.sqrt(is_candidate.sum())), int(is_candidate.sum()) // 39), 1)
    means = faiss.Kmeans(points.shape[1], count, niter=12, seed=0, min_points_per_centroid=1)
    means.train(points[is_candidate.numpy()])
    facts = {"probes": 1, "bias_scale": scale}
    clusters = Clusters(means.centroids, means.index.search(points, 1)[1][:, 0], facts)
    index, started = Index(clusters, vectors, bias), time.perf_counter()
    exact = top_k(queries, vectors, bias, _MEASURED_TOP, changes).items
    exact_seconds = time.perf_counter() - started
    while True:
        started = time.perf_counter()
        found = index.search(queries, _MEASURED_TOP, changes).items
        seconds = time.perf_counter() - started
        hits = (exact[:, :, None] == found[:, None, :]).any(2).mean(1)
        if hits[::2].mean() >= recall or index.probes == count:
            break
        index.probes = min(math.ceil(index.probes * 1.4), count)
    measured = {
        "wanted_recall": recall,
        "clusters": count,
        "probes": index.probes,
        f"recall@{_MEASURED_TOP}": float((hits[1::2] if len(hits) > 1 else hits).mean()),
        "measured_users": max(len(hits) // 2, 1),
        "speed_over_exact": exact_seconds / seconds,
    }
    return replace(clusters, facts=facts | measured)


def _extended(vectors: Tensor, last: Tensor) -> np.ndarray:
    return torch.cat([vectors, last.unsqueeze(1)], 1).numpy()


def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise InputError(
            "an index needs FAISS: install jagrec with its extra 'faiss'. To make lists from a "
            "model that has one, --exact will also do."
        ) from None
    return faiss
