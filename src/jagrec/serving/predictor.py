"""Score rows that are in memory."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jagrec.models.features import Factory
from jagrec.serving.model_folder import load_model
from jagrec.tasks.interfaces import SavedModel


class Predictor:
    """A trained model with its feature processing. Threads may share one.

    Example:
        ```py
        predictor = jagrec.Predictor.load("run")
        predictor.predict([{"user": "u1", "item": "i3", "price": 9.5}])
        ```
    """

    def __init__(self, model: SavedModel) -> None:
        self._model = model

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
        return cls(load_model(Path(folder), model))

    def predict(self, rows: Any) -> np.ndarray:
        """Return a float32 for each row of pandas, Polars, Arrow or DuckDB data, or of dicts.

        It is what `jagrec predict` gives for the same rows in a file, up to rounding.

        Raises:
            ValueError: A column is missing, or a value does not fit it. Rows count from 0.
        """
        return self._model.predict_rows(rows)
