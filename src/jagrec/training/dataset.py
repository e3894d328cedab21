"""A run's data: prepared from the user's files, or from the built-in generated log."""

import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jagrec.data import generated
from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.preparing.cache import load_prepared, prepare_for_one_use
from jagrec.data.preparing.prepared import Prepared, is_prepared
from jagrec.data.preparing.splits import Split
from jagrec.metrics import Metrics
from jagrec.training.config import TrainConfig
from jagrec.training.presets import MOST_TABLE_ROWS

# `jagrec data generate` takes seeds below this, so its files never repeat the built-in rows.
BUILT_IN_SEED = 2**32


@dataclass(frozen=True)
class Dataset:
    prepared: Prepared
    whence: str = ""  # A sentence for the user.
    is_generated: bool = False
    best_reachable_auc: float | None = None  # on the validation rows, if those are generated

    def settled(self, config: TrainConfig) -> TrainConfig:
        """With every setting that the data has decided."""
        own: dict[str, Any] = {"data": config.data, "seed": config.seed}
        config = replace(config, **(asdict(self.prepared.settings) | own))
        return config.resolved(self.prepared.rows("train"))


def load_for_format_1(config: TrainConfig, report: Report, fingerprint: str | None) -> Dataset:
    """The data of a run that jagrec 0.1 began, with accents in the form that its pyarrow gave."""
    dataset = load_dataset(config, report)
    if fingerprint in (None, dataset.prepared.fingerprint) or _is_fixed(config):
        return dataset
    other = "NFD" if dataset.prepared.features.schema.accents == "NFC" else "NFC"
    return load_dataset(replace(config, accents=other), report)


def _is_fixed(config: TrainConfig) -> bool:
    return any(is_prepared(Path(name)) for name in config.data)


def load_dataset(config: TrainConfig, report: Report) -> Dataset:
    settings = DataConfig.within(config)
    if (
        config.table_rows is None
        and config.id_map in (None, "vocabulary")
        and not _is_fixed(config)
    ):
        settings = replace(settings, table_rows=MOST_TABLE_ROWS.get(config.preset or ""))
    if config.data:
        return Dataset(*load_prepared(settings, report))
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        path, labels, truths = Path(folder, "generated click log"), [], []
        with path.open("wb") as file:
            for log, truth in generated.generate(config.generated_rows, BUILT_IN_SEED):
                file.write(log.to_text())
                labels.append(log.labels)
                truths.append(truth)
        prepared = prepare_for_one_use(replace(settings, data=[str(path)]), report)
    method, valid_rows = prepared.settings.split, prepared.rows("valid")
    is_as_generated = config.label in (None, "label") and prepared.settings.task == "binary"
    if method not in ("tail", "random") or not is_as_generated or config.skip_bad_rows:
        return Dataset(prepared, is_generated=True)
    is_valid = np.concatenate(
        [*Split(method, config.generated_rows, valid_rows, config.seed).masks()]
    )
    metrics = Metrics(["auc"], local=True)
    metrics.update(*(torch.from_numpy(np.concatenate(x)[is_valid]) for x in (truths, labels)))
    return Dataset(prepared, is_generated=True, best_reachable_auc=metrics.compute()["auc"])
