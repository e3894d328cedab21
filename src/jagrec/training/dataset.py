"""Read a run's data, split it, and fit the features on the training rows alone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from jagrec.data import criteo, generated
from jagrec.data.click_log import ClickLog
from jagrec.data.features import Examples, FeatureEncoder
from jagrec.data.text import check_readable
from jagrec.errors import InputError
from jagrec.metrics import BinaryMetrics
from jagrec.training.config import TrainConfig

# `jagrec data generate` takes seeds below this, so its files never repeat the built-in rows.
BUILT_IN_SEED = 2**32


@dataclass(frozen=True)
class Dataset:
    encoder: FeatureEncoder
    train: Examples
    valid: Examples
    fingerprint: str
    is_generated: bool
    best_reachable_auc: float | None  # on the validation rows, if those are generated


def load_dataset(config: TrainConfig) -> Dataset:
    data_paths, valid_paths = list(map(Path, config.data)), list(map(Path, config.valid))
    for path in data_paths + valid_paths:
        check_readable(path)
    truth = best_auc = None
    if data_paths:
        log = criteo.read_all(data_paths)
    else:
        blocks, truths = zip(*generated.generate(config.generated_rows, BUILT_IN_SEED), strict=True)
        log, truth = ClickLog.join(blocks), np.concatenate(truths)
    source = ", ".join(config.data) or "the generated log"

    if valid_paths:
        train, valid = log, criteo.read_all(valid_paths)
    else:
        train_rows, valid_rows = _split(len(log), config, source)
        train, valid = log[train_rows], log[valid_rows]
        if truth is not None:
            metrics = BinaryMetrics()
            metrics.update(torch.from_numpy(truth[valid_rows]), torch.from_numpy(valid.labels))
            best_auc = metrics.compute()["auc"]
    if train.labels.min() == train.labels.max():
        raise InputError(
            f"{source}: all {len(train):,} training rows have the label {train.labels[0]}, so "
            "there is nothing to learn. Give rows with and without a click."
        )
    encoder = FeatureEncoder.fit(train, config.min_count)
    return Dataset(
        encoder,
        encoder.encode(train),
        encoder.encode(valid),
        fingerprint=train.fingerprint() + valid.fingerprint(),
        is_generated=not data_paths,
        best_reachable_auc=best_auc,
    )


def _split(rows: int, config: TrainConfig, source: str) -> list[slice] | list[np.ndarray]:
    cut = rows - max(round(rows * config.valid_fraction), 1)
    if cut < 2:
        raise InputError(
            f"{source}: of {rows:,} rows, --valid-fraction {config.valid_fraction} leaves {cut} to "
            "train on. Give more rows."
        )
    if config.split == "tail":
        return [slice(cut), slice(cut, None)]
    order = np.random.default_rng(config.seed).permutation(rows)
    return [np.sort(order[:cut]), np.sort(order[cut:])]
