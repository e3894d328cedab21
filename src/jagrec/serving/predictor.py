"""Use a model from Python: score rows, or make lists."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.config import DataConfig
from jagrec.data.events.listed import listed_values
from jagrec.data.frames import sources_of
from jagrec.data.reading.bad_rows import BadRows
from jagrec.deltas.folder import Delta
from jagrec.machine.locks import ReadWriteLock
from jagrec.models.features import Factory
from jagrec.serving.model_deltas import applied, changed_in
from jagrec.serving.model_folder import Stored, retrieval_model
from jagrec.support.errors import InputError
from jagrec.tasks.interfaces import Earlier, SavedModel
from jagrec.tasks.retrieval.recommending import Recommender


class Predictor:
    """A trained model with its feature processing. Threads may share one.

    Example:
        ```py
        predictor = jagrec.Predictor.load("run")
        predictor.predict([{"user": "u1", "item": "i3", "price": 9.5}])
        ```
    """

    def __init__(
        self, model: SavedModel, stored: Stored | None = None, factory: Factory | str | None = None
    ) -> None:
        self._model, self._stored, self._factory = model, stored, factory
        self._current = stored.version if stored else ""
        self._lock, self._updating = ReadWriteLock(), ReadWriteLock()

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], model: Factory | str | None = None
    ) -> "Predictor":
        """Load a MODEL, or that of a RUN.

        Args:
            model: For a model of your own, its factory or "package.module:factory". A module that
                only the folder names is never imported.

        Raises:
            ValueError: The folder is damaged, or the factory is missing or builds another model.
        """
        stored = Stored.read(Path(folder))
        return cls(stored.loaded(model), stored, model)

    @property
    def version(self) -> str:
        """The model's version. A run and its exports have the same, and a delta names two."""
        return self._current

    def update(
        self, delta: str | os.PathLike[str], *, check: Callable[["Predictor"], object] | None = None
    ) -> None:
        """Apply a delta from `jagrec export --since`. The folder that was loaded stays as it is.

        Each call of another thread sees the old model or the new one, and never a part of both.

        Args:
            check: Gets a predictor of the new version, for that call alone, while other threads
                wait. If it raises, the old version stays.

        Raises:
            ValueError: The delta is damaged, or is for another version. Nothing has changed then.
        """
        folder = Path(delta)
        changes = Delta.read(folder)
        with self._updating.writing():
            assert self._stored is not None
            new = applied(self._stored, changes, folder)
            model = new.stored.built(self._factory, Earlier(self._model, changed_in(changes)))
            model.build_indices()
            with self._lock.writing():
                undo = new.finish()
                try:
                    model.check_loaded(new.stored.tensors)
                    if check is not None:
                        check(Predictor(model, new.stored))
                except BaseException:
                    undo.finish()
                    raise
                self._model, self._stored, self._current = model, new.stored, changes.version

    @contextlib.contextmanager
    def pinned(self) -> Iterator[SavedModel]:
        """Keep updates out, so that this thread's calls within it all see one version."""
        with self._lock.reading():
            yield self._model

    def predict(self, rows: Any, *, events: Any = None) -> np.ndarray:
        """Return a float32 for each row of pandas, Polars, Arrow or DuckDB data, or of dicts.

        It is what `jagrec predict` gives for the same rows in a file, up to rounding.
        With several labels it is [rows, labels], in the order in which they were named.

        Args:
            events: For a model with earlier events: later rows, as frames or files, with or
                without labels. They count in this call only, and each only for rows after it.

        Raises:
            ValueError: A column is missing, or a value does not fit it. Rows count from 0.
        """
        with self._lock.reading():
            model = self._model if events is None else self._with_events(events, DataConfig())
            return model.predict_rows(rows)

    def recommend(
        self,
        users: Any = None,
        *,
        histories: Any = None,
        events: Any = None,
        top: int = 10,
        items: Any = None,
        seen: str = "auto",
        exact: bool = False,
    ) -> pa.Table:
        """Return the best items of a retrieval model, as `jagrec recommend` does.

        The columns are the user, `rank` from 1, the item, `score`, and `source`. That is "history",
        or "popular" for a user who has none.

        Args:
            users: Their ids. By default those of `events`, or else all of the model's.
            histories: In place of users: a list of items for each, oldest first. The table
                numbers them from 0.
            events: Fresh events, as frames or files. They count in this call only.
            items: The only items that lists may have.
            seen: "exclude" or "allow" the items that a user has had; "auto" is as in training.
            exact: Do not use the model's index.
        """
        with self._lock.reading():
            model = retrieval_model(self._model)
            if users is not None and histories is not None:
                raise InputError(
                    "give users or histories, and not both. To add to users, pass events."
                )
            allowed = (
                None if items is None else listed_values(items, model.catalogue.items, "items")
            )
            recommender = Recommender.of(model, exact, allowed)
            if events is not None:
                sources = sources_of(events, "events")
                recommender = recommender.with_events(sources, DataConfig(), BadRows(None))
            if histories is not None:
                audience = recommender.audience_of(histories)
            else:
                listed = (
                    None if users is None else listed_values(users, model.catalogue.users, "users")
                )
                audience = recommender.audience(listed)
            return pa.concat_tables(recommender.lists(audience, top, seen))

    def similar(self, items: Any = None, *, top: int = 10, among: Any = None) -> pa.Table:
        """Return the item, `rank`, `similar` and `score` for these items, or by default for all.

        Args:
            among: The only items that lists may have.

        Raises:
            ValueError: The model does not know one of `items`.
        """
        with self._lock.reading():
            model = retrieval_model(self._model)
            asked, allowed = (
                None if given is None else listed_values(given, model.catalogue.items, name)
                for given, name in ((items, "items"), (among, "among"))
            )
            return pa.concat_tables(Recommender.of(model, items=allowed).similar(asked, top))

    def evaluate(
        self, data: Any, *, seen: str = "auto", events: Any = None, **settings: Any
    ) -> dict[str, Any]:
        """Return what `jagrec evaluate --json` prints, for frames or files.

        Args:
            data: Labelled rows; or for a retrieval model, the events that came next.
            events: As for `predict`.
            settings: For reading text files, such as `delimiter`.
        """
        options = DataConfig().updated(settings, "evaluate()")
        with self._lock.reading():
            model = self._model if events is None else self._with_events(events, options)
            return model.evaluate(sources_of(data, "evaluation"), options, seen)

    def _with_events(self, events: Any, options: DataConfig) -> SavedModel:
        return self._model.with_events(sources_of(events, "events"), options)
