"""A retrieval model as it is served."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pydantic import BaseModel, ConfigDict, Field

from jagrec.data.events.id_lists import IdList
from jagrec.data.events.listed import listed_values
from jagrec.data.values.cells import StringColumn
from jagrec.server.metrics import Metrics
from jagrec.server.replies import Refusal
from jagrec.serving.model_folder import retrieval_model
from jagrec.serving.predictor import Predictor
from jagrec.support.errors import InputError, quoted
from jagrec.tasks.retrieval.fresh import histories_of
from jagrec.tasks.retrieval.model import RetrievalModel
from jagrec.tasks.retrieval.recommending import Recommender

Id = str | int | float
Top = Annotated[int, Field(ge=1, description="The most items in the list.")]
_FOUND, _SEARCHED_AT_ONCE = 20, 1 << 16


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Recommend(Request):
    """Give a user or a history."""

    user: Id | None = None
    history: Annotated[list[Id] | None, Field(description="Items, oldest first.")] = None
    top: Top = 10
    exclude: Annotated[list[Id], Field(description="Items to leave out.")] = []
    items: Annotated[list[Id] | None, Field(description="The only items to choose from.")] = None
    seen: Literal["auto", "exclude", "allow"] = "auto"
    context: Annotated[dict[str, Any], Field(description="Further columns for the ranker.")] = {}


class Similar(Request):
    item: Id
    top: Top = 10


class Found(NamedTuple):
    items: list[Any]
    scores: list[float]
    titles: list[str] | None
    source: str | None = None  # "history" or "popular".

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Retrieval:
    task = "retrieval"

    def __init__(self, predictor: Predictor, metrics: Metrics) -> None:
        self.predictor, self._metrics = predictor, metrics
        self.adopt(predictor)

    def adopt(self, version: Predictor) -> None:
        """Describe a version and warm it up. Raises if its vectors are not finite."""
        with version.pinned() as pinned:
            model = retrieval_model(pinned)
            if not model.item_vectors.isfinite().all():
                raise InputError("the model's vectors are not finite.")
            catalogue, first = model.catalogue, model.histories.lengths.argmax()
            user = catalogue.users.spelled(np.r_[first]).to_pylist()
            items = version.recommend(user, top=1, seen="allow")[catalogue.items.name]
            version.recommend(histories=[items, []])
            version.similar(items)
        self.user, self.item = catalogue.users.name, catalogue.items.name
        self.examples = {"user": user[0], "item": items[0].as_py()}
        self._has_index = model.clusters is not None

    def group_of(self, request: Recommend) -> Hashable:
        """What an index finds depends on how many items it is asked for."""
        size = (request.top, len(request.exclude)) if self._has_index else None
        return None if request.items is not None else (request.user is None, request.seen, size)

    def recommend(self, requests: list[Recommend]) -> tuple[list[Found], dict[str, str]]:
        """They are all of one group."""
        with self.predictor.pinned() as pinned:
            model, first = retrieval_model(pinned), requests[0]
            users, items = model.catalogue.users, model.catalogue.items
            allowed = None if first.items is None else listed_values(first.items, items, "items")
            recommender = Recommender.of(model, items=allowed)
            excluded = _numbers(items, [one.exclude for one in requests], "exclude")
            if first.user is None:
                histories = recommender.audience_of([one.history for one in requests]).histories
                asked = sum(len(one.history or ()) for one in requests)
                counts = self.item, asked, asked - int(histories.lengths.sum())
            else:
                listed = listed_values([one.user for one in requests], users, "user")
                histories = histories_of(model.histories, listed.in_model)
                counts = self.user, len(requests), int((listed.in_model < 0).sum())
            top = max(one.top + len(own) for one, own in zip(requests, excluded, strict=True))
            lists = recommender.ranker.lists(histories, top, model.allows_seen(first.seen))
            self._metrics.count_ids(*counts)
            for row, own in zip(lists.items, excluded, strict=True):
                row[np.isin(row, own) if len(own) else slice(0)] = -1
            found = _spelled(model, *lists, [one.top for one in requests])
            sources = ("history" if length else "popular" for length in histories.lengths.tolist())
            found = [
                one._replace(source=source) for one, source in zip(found, sources, strict=True)
            ]
            return found, {"version": self.predictor.version}

    def similar(self, requests: list[Similar]) -> tuple[list[Found], dict[str, str]]:
        with self.predictor.pinned() as pinned:
            model, tops = retrieval_model(pinned), [one.top for one in requests]
            asked = listed_values(
                [one.item for one in requests], model.catalogue.items, "item"
            ).in_model
            if not (model.ranker.is_candidate[asked] & (asked >= 0)).all():
                raise Refusal(404, f"the model has no item {quoted(str(requests[0].item))}.")
            lists = model.ranker.similar(asked, max(tops))
            return _spelled(model, *lists, tops), {"version": self.predictor.version}

    def search(self, requests: list[tuple[str, str]]) -> tuple[list[Any], dict[str, str]]:
        """Return some "users" or "items" with a text in their id or title, the busiest first."""
        ((role, text),) = requests
        with self.predictor.pinned() as pinned:
            model = retrieval_model(pinned)
            catalogue, is_user = model.catalogue, role == "users"
            ids, titles = (
                (catalogue.users, None) if is_user else (catalogue.items, catalogue.titles)
            )
            events = model.histories.lengths if is_user else model.trends.counts[:, 0]
            is_found = _having(ids.written, text) | (titles is not None and _having(titles, text))
            found = np.flatnonzero(
                is_found & (events > 0 if is_user else model.ranker.is_candidate)
            )
            found = found[np.argsort(-events[found], kind="stable")[:_FOUND]]
            reply = {role: ids.spelled(found).to_pylist()}
            reply |= {} if titles is None else {"titles": titles[found].to_list()}
            return [reply], {"version": self.predictor.version}


def _numbers(known: IdList, lists: Sequence[Sequence[Id]], origin: str) -> list[np.ndarray]:
    flat = [one for some in lists for one in some]
    numbers = listed_values(flat, known, origin).in_model if flat else np.empty(0, np.int32)
    return [numbers[a:b] for a, b in pairwise([0, *accumulate(map(len, lists))])]


def _spelled(
    model: RetrievalModel, items: np.ndarray, scores: np.ndarray, tops: list[int]
) -> list[Found]:
    is_kept = (items >= 0) & ((items >= 0).cumsum(axis=1) <= np.array(tops)[:, None])
    numbers, values, titles = items[is_kept], scores[is_kept].tolist(), model.catalogue.titles
    ids, texts = (
        model.catalogue.items.spelled(numbers).to_pylist(),
        titles and titles[numbers].to_list(),
    )
    spans = pairwise([0, *is_kept.sum(axis=1).cumsum().tolist()])
    return [
        Found(ids[a:b], values[a:b], texts[a:b] if isinstance(texts, list) else None)
        for a, b in spans
    ]


def _having(texts: StringColumn, text: str) -> np.ndarray:
    parts = (
        texts[at : at + _SEARCHED_AT_ONCE].to_arrow()
        for at in range(0, len(texts), _SEARCHED_AT_ONCE)
    )
    found = compute.match_substring(pa.chunked_array(parts), text, ignore_case=True)
    return found.to_numpy()
