"""A ranking run's data: prepared from the user's rows, or from the built-in generated log."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from jagrec.data import generated
from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.preparing.cache import load_prepared, prepare_for_one_use
from jagrec.data.preparing.prepared import Prepared, is_prepared
from jagrec.data.preparing.splits import Split
from jagrec.metrics import Metrics
from jagrec.tasks.config import TaskConfig

# `jagrec data generate` takes seeds below this, so its files never repeat the built-in rows.
BUILT_IN_SEED = 2**32


@dataclass(frozen=True)
class Dataset:
    prepared: Prepared
    names: list[str]  # Of the files or frames. Generated data has none.
    note: str = ""  # A sentence that says where the prepared data is kept.
    best_reachable_auc: float | None = None  # On the validation rows, if those are generated.


def load_dataset(config: TaskConfig, report: Report, fingerprint: str | None = None) -> Dataset:
    """Prepare the data, or find it prepared.

    Args:
        fingerprint: That of the run which is resumed. One that jagrec 0.1 began has its accents in
            the Unicode form that its pyarrow gave, which only this tells.
    """
    if not config.data:
        return _generated(config, report)
    settings = DataConfig.within(config)
    prepared, note = load_prepared(settings, report)
    is_other = fingerprint not in (None, prepared.fingerprint)
    if is_other and config.id_rules == 1 and not is_prepared(Path(config.data[0])):
        form = "NFD" if prepared.features.schema.accents == "NFC" else "NFC"
        prepared, note = load_prepared(settings.updated({"accents": form}), report)
    return Dataset(prepared, config.data, note)


def _generated(config: TaskConfig, report: Report) -> Dataset:
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        path, labels, truths = Path(folder, "generated click log"), [], []
        with path.open("wb") as file:
            for log, truth in generated.generate(config.generated_rows, BUILT_IN_SEED):
                file.write(log.to_text())
                labels.append(log.labels)
                truths.append(truth)
        prepared = prepare_for_one_use(replace(DataConfig.within(config), data=[str(path)]), report)
    method, valid_rows = prepared.settings.split, prepared.rows("valid")
    is_as_generated = config.label in (None, "label") and prepared.settings.task == "binary"
    if method not in ("tail", "random") or not is_as_generated or config.skip_bad_rows:
        return Dataset(prepared, [])
    split = Split(method, config.generated_rows, valid_rows, config.seed)
    is_valid = np.concatenate([*split.masks()])
    metrics = Metrics(["auc"], local=True)
    metrics.update(*(torch.from_numpy(np.concatenate(x)[is_valid]) for x in (truths, labels)))
    return Dataset(prepared, [], best_reachable_auc=metrics.compute()["auc"])
