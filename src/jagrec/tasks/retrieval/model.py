"""A trained retrieval model: the network, the blend, and the log that they were trained on."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from jagrec.data.arrays import bounds_of
from jagrec.data.config import DataConfig
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.overlap import count_early, notices_of
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.sources import Source
from jagrec.metrics.lists import list_metrics
from jagrec.models.config import ModelConfig
from jagrec.models.features import Factory
from jagrec.models.retriever import Retriever
from jagrec.support.errors import InputError
from jagrec.tasks.interfaces import Earlier, SavedModel
from jagrec.tasks.retrieval.baselines import Baselines
from jagrec.tasks.retrieval.blend import Blend
from jagrec.tasks.retrieval.fresh import read_fresh
from jagrec.tasks.retrieval.index import Clusters
from jagrec.tasks.retrieval.neighbours import Neighbours
from jagrec.tasks.retrieval.network import all_item_vectors, build_network
from jagrec.tasks.retrieval.ranker import Ranker
from jagrec.tasks.retrieval.reporting import verdict
from jagrec.tasks.retrieval.trends import Trends
from jagrec.tasks.retrieval.validation import TITLES, TOP
from jagrec.tasks.task import Results

_PREFIX = "retrieval/"


@dataclass(frozen=True)
class RetrievalModel(SavedModel):
    config: ModelConfig
    network: Retriever
    catalogue: Catalogue
    histories: Histories
    trends: Trends
    is_trained: np.ndarray  # For each item.
    blend: Blend
    seen: str  # "allow" or "exclude"
    id_map: str | None
    table_rows: int | None
    table_dtype: str  # As the tables are now. `config` has that of training.
    clusters: Clusters | None = None
    trained_on_generated_data = False

    @property
    def titles(self) -> Mapping[str, str]:
        return TITLES

    @functools.cached_property
    def item_vectors(self) -> Tensor:
        return all_item_vectors(self.network, self.is_trained)

    @functools.cached_property
    def ranker(self) -> Ranker:
        has_times = self.catalogue.order == "times" and self.config.model == "hstu"
        parts = self.network, self.item_vectors, self.blend, self.trends
        return Ranker(*parts, self.catalogue.is_joined, has_times, self.clusters)

    def use_vectors(self, items: Tensor, units: Tensor) -> None:
        """Take `item_vectors` and the ranker's `unit_vectors` from memory that others share."""
        vars(self)["item_vectors"] = items
        vars(self).pop("ranker", None)
        vars(self.ranker)["unit_vectors"] = units

    def allows_seen(self, seen: str) -> bool:
        if seen not in ("auto", "allow", "exclude"):
            raise InputError(f"seen is {seen!r}. Choose from: auto, exclude, allow.")
        return (self.seen if seen == "auto" else seen) == "allow"

    def evaluate(
        self, sources: Sequence[Source], options: DataConfig, seen: str = "auto"
    ) -> Results:
        bad_rows, allows_seen = BadRows(options.skip_bad_rows), self.allows_seen(seen)
        fresh = read_fresh(self.catalogue, self.histories, sources, options, bad_rows)
        is_scored = (fresh.before.lengths > 0) & (fresh.events.lengths > 0)
        if not is_scored.any():
            cause = (
                "it has these events already" if fresh.repeated else "it knows none of these users"
            )
            raise InputError(
                f"the model cannot be measured, since {cause}. Give what happened next."
            )
        for notice in notices_of(fresh.repeated, count_early(fresh.before, fresh.events)):
            warnings.warn(notice, stacklevel=1)
        before, after = fresh.before[is_scored], fresh.events[is_scored]
        lists = self.ranker.lists(before, TOP, allows_seen).items
        count = int(self.ranker.is_candidate.sum())
        metrics = list_metrics(lists, *after.flat()[:2], count)
        baselines = Baselines(self.histories, self.trends, before, allows_seen, TOP)
        measured = baselines.measure(after, count)
        return {
            **metrics,
            "baselines": measured,
            "verdict": verdict(metrics, measured),
            "seen": "allow" if allows_seen else "exclude",
            "rows": int(after.lengths.sum()),
            "scored_users": len(before),
            "unknown_users": int((fresh.before.lengths == 0).sum()),
            "skipped_rows": fresh.skipped_rows,
        }

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        (catalogue, arrays), log = self.catalogue.to_stored(), self.histories
        items, times = log.items, log.times
        if log.lengths.sum() < len(items):
            _, items, times = log.flat()
        arrays |= {"bounds": bounds_of(log.lengths), "items": items, "times": times}
        arrays |= {"counts": self.trends.counts, "knots": self.trends.knots}
        arrays["neighbours"], arrays["cosines"] = self.trends.neighbours
        arrays["is_trained"] = self.is_trained
        metadata = {
            "task": "retrieval",
            "architecture": asdict(self.config),
            "catalogue": catalogue,
            "blend": self.blend.weights,
            **{
                name: getattr(self, name)
                for name in ("seen", "id_map", "table_rows", "table_dtype")
            },
        }
        if self.clusters:
            metadata["index"] = self.clusters.facts
            arrays |= {"centroids": self.clusters.centroids, "clusters": self.clusters.of_items}
        with warnings.catch_warnings(action="ignore"):  # That mapped arrays cannot be written.
            return metadata, {_PREFIX + name: torch.from_numpy(a) for name, a in arrays.items()}

    @classmethod
    def from_stored(
        cls,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        factory: Factory | None,
        earlier: Earlier | None = None,
    ) -> Self:
        if factory is not None:
            raise InputError("it is a built-in model, and needs no factory. Leave that out.")
        arrays = {k.removeprefix(_PREFIX): t.numpy() for k, t in tensors.items() if _PREFIX in k}
        config = ModelConfig(**metadata["architecture"])
        catalogue = Catalogue.from_stored(metadata["catalogue"], arrays)
        clusters, neighbours = None, Neighbours(arrays["neighbours"], arrays["cosines"])
        if "index" in metadata:
            clusters = Clusters(arrays["centroids"], arrays["clusters"], metadata["index"])
        return cls(
            config=config,
            network=build_network(
                config, catalogue, metadata["id_map"], metadata["table_rows"]
            ).eval(),
            catalogue=catalogue,
            histories=Histories.between(arrays["bounds"], arrays["items"], arrays["times"]),
            trends=Trends(arrays["counts"], arrays["knots"], len(arrays["items"]), neighbours),
            is_trained=arrays["is_trained"],
            blend=Blend(metadata["blend"]),
            clusters=clusters,
            **{name: metadata[name] for name in ("seen", "id_map", "table_rows", "table_dtype")},
        )

    def build_indices(self) -> None:
        for ids in self.catalogue.users, self.catalogue.items:
            ids.find(replace(ids, keys=ids.keys[:1]))

    def check_loaded(self, tensors: Mapping[str, Tensor]) -> None:
        """A built-in network is the one that was saved."""
