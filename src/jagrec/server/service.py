"""The models of a server, and what its routes ask of them."""

import gc
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
from pydantic_core import to_json

from jagrec.data.reading.block import key_of
from jagrec.server.batching import Batcher, Call
from jagrec.server.config import ServeConfig
from jagrec.server.metrics import Metrics
from jagrec.server.ranking import Ranking, Row
from jagrec.server.replies import Refusal
from jagrec.server.retrieval import Found, Recommend, Retrieval, Similar
from jagrec.serving.predictor import Predictor
from jagrec.support.errors import InputError, quoted, suggest
from jagrec.support.settings import bytes_in
from jagrec.tasks.ranking.model import RankingModel

Versions = dict[str, str]
_MOST_SPREAD = 4
_REWORDED = {
    "the input, ": "",
    "the input has": "row 0 has",
    "histories, entry": "history, entry",
    "Pass --date-order dmy or mdy": "Write it as in 2024-12-31",
}


class Service:
    """A ranking model, a retrieval model, or both. Another thread may replace either."""

    def __init__(self, config: ServeConfig, metrics: Metrics) -> None:
        self.config, self.metrics, self.batcher = config, metrics, Batcher(metrics)
        self.ranking: Ranking | None = None
        self.retrieval: Retrieval | None = None

    def take(self, predictor: Predictor) -> None:
        """Warm a model up, and then serve it in the place of the one for its task."""
        with predictor.pinned() as model:
            is_ranking = isinstance(model, RankingModel)
        ranking = Ranking(predictor, self.metrics) if is_ranking else self.ranking
        retrieval = self.retrieval if is_ranking else Retrieval(predictor, self.metrics)
        if ranking and retrieval:
            _pair_columns(ranking, retrieval)
        self.ranking, self.retrieval = ranking, retrieval
        collect_soon()

    @property
    def models(self) -> dict[str, Ranking | Retrieval]:
        """By task. The first is the one that replies name as their `version`."""
        return {one.task: one for one in (self.retrieval, self.ranking) if one}

    @property
    def versions(self) -> Versions:
        return {task: one.predictor.version for task, one in self.models.items()}

    def scorer(self) -> Ranking:
        if self.ranking is None:
            raise Refusal(404, "this model makes lists, and scores no rows. Use /recommend.")
        return self.ranking

    def lister(self) -> Retrieval:
        if self.retrieval is None:
            raise Refusal(404, "this model scores rows, and makes no lists. Use /predict or /rank.")
        return self.retrieval

    def check_size(self, name: str, count: int) -> None:
        if count > self.config.max_rows:
            raise Refusal(
                413, f"'{name}' has {count:,} entries, and the limit is {self.config.max_rows:,}."
            )

    def check_spread(self, context: Row, rows: int) -> None:
        """A context is copied into each row, so a small request could make a huge batch."""
        if rows * len(to_json(context)) > _MOST_SPREAD * bytes_in(self.config.max_body):
            raise Refusal(413, f"'context' is too large to be read for each of {rows:,} rows.")

    async def predict(self, rows: Any, name: str = "rows") -> tuple[np.ndarray, Versions]:
        group_of = self.scorer().group_of
        if type(rows) is not list:
            raise Refusal(
                422, f"'{name}' has to be a list of objects, each with the model's columns."
            )
        self.check_size(name, len(rows))
        for number, row in enumerate(rows):
            if type(row) is not dict:
                raise Refusal(422, f"row {number} has to be an object, with the model's columns.")
        return await self._ask(self._predict, group_of(rows), rows)

    async def recommend(self, requests: list[Recommend]) -> tuple[list[Found], Versions]:
        """They differ only in their users or histories."""
        group_of, first = self.lister().group_of, requests[0]
        self.check_size("history", sum(len(one.history or ()) for one in requests))
        if any((one.user is None) == (one.history is None) for one in requests):
            raise Refusal(
                422, "give one of 'user' and 'history'. An empty history gets what is popular."
            )
        if first.context and not self.ranking:
            raise Refusal(422, "'context' is for a server with --ranker.")
        self._check_top(first.top)
        self.check_size("exclude", len(first.exclude))
        self.check_size("items", len(first.items or ()))
        if (base := self._ranker_row(first)) is None:
            return await self._ask(self._recommend, group_of(first), requests)
        count = max(self.config.candidates, first.top)
        if len(requests) > 1 and count * len(requests) > self.config.max_rows:
            raise Refusal(
                413,
                f"the ranker scores {count:,} items for each list, so a request may ask for "
                f"{max(self.config.max_rows // count, 1):,} lists.",
            )
        self.check_spread(first.context, count)
        asked = [one.model_copy(update={"top": count}) for one in requests]
        found, versions = await self._ask(self._recommend, group_of(asked[0]), asked)
        return await self._ranked(requests, base, found, versions)

    async def similar(self, request: Similar) -> tuple[list[Found], Versions]:
        self.lister()
        self._check_top(request.top)
        return await self._ask(self._similar, "", [request])

    async def search(self, role: str, text: str) -> tuple[list[Any], Versions]:
        self.lister()
        return await self._ask(self._search, None, [(role, text)])

    def context_columns(self) -> list[str]:
        """Return what the ranker reads beside the user and the item."""
        if not (self.ranking and self.retrieval):
            return []
        own = _pair_columns(self.ranking, self.retrieval)
        return [one.name for one in self.ranking.inputs if one.is_required and one.name not in own]

    def _ranker_row(self, request: Recommend) -> Row | None:
        """Return the columns that the candidates share, or None if they are not to be ranked."""
        if self.ranking is None:
            return None
        names = {key_of(one.name): one.name for one in self.ranking.inputs}
        row = dict.fromkeys(self.context_columns())
        for name, value in request.context.items():
            if key_of(name) not in names:
                raise Refusal(
                    422, f"the ranker has no column {quoted(name)}. {suggest(name, names.values())}"
                )
            row[names[key_of(name)]] = value
        # A ranker knows a person by the user's id alone. It would give every history one list.
        user = _pair_columns(self.ranking, self.lister())[0]
        return None if user and request.user is None and row.get(user) is None else row

    async def _ranked(
        self, requests: list[Recommend], base: Row, found: list[Found], versions: Versions
    ) -> tuple[list[Found], Versions]:
        user, item = _pair_columns(ranking := self.scorer(), self.lister())
        rows: list[Row] = []
        for one, some in zip(requests, found, strict=True):
            who = {user: base.get(user) if one.user is None else one.user} if user else {}
            rows += [base | who | {item: own} for own in some.items]
        scores, theirs = await self._ask(self._predict, ranking.group_of(rows[:1]), rows)
        scores, ranked = scores.reshape(len(rows), len(ranking.outputs))[:, 0], []
        for request, some in zip(requests, found, strict=True):
            own, scores = np.split(scores, [len(some.items)])
            order = np.argsort(-own, kind="stable")[: request.top].tolist()
            titles = some.titles and [some.titles[i] for i in order]
            ranked.append(
                Found([some.items[i] for i in order], own[order].tolist(), titles, some.source)
            )
        return ranked, versions | {"ranker_version": theirs["version"]}

    async def _ask(self, call: Call, group: Hashable, items: list[Any]) -> Any:
        try:
            return await self.batcher.submit(call, group, items)
        except InputError as error:
            text = str(error)
            for librarys, own in _REWORDED.items():
                text = text.replace(librarys, own, 1)
            raise Refusal(422, text) from None

    def _check_top(self, top: int) -> None:
        if top > self.config.max_top:
            raise Refusal(422, f"'top' is above {self.config.max_top:,}, which is the limit.")

    # A batch runs on whichever model is served by then.

    def _predict(self, rows: list[Row]) -> Any:
        return self.scorer().predict(rows)

    def _recommend(self, requests: list[Recommend]) -> Any:
        return self.lister().recommend(requests)

    def _similar(self, requests: list[Similar]) -> Any:
        return self.lister().similar(requests)

    def _search(self, requests: list[tuple[str, str]]) -> Any:
        return self.lister().search(requests)


def collect_soon() -> None:
    """Free a replaced model, whose modules refer to each other, once its last batch has ended."""
    timer = threading.Timer(1, gc.collect)
    timer.daemon = True
    timer.start()


def _pair_columns(ranking: Ranking, retrieval: Retrieval) -> tuple[str | None, str]:
    """Return the ranker's columns for the user, if it has one, and for the item."""
    names = {key_of(one.name): one.name for one in ranking.inputs}
    item = names.get(key_of(retrieval.item)) or ranking.item
    if item is None:
        raise InputError(
            f"the ranker has no column {quoted(retrieval.item)}, so it cannot rank items."
        )
    return names.get(key_of(retrieval.user)) or ranking.user, item
