"""What looks wrong with a trained model, in plain words."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from jagrec.data.columns.schema import NUMERIC
from jagrec.data.preparing.prepared import Prepared
from jagrec.support.errors import quoted
from jagrec.tasks.ranking.objective import Target
from jagrec.tasks.ranking.validated import Validated, interval

_TOO_GOOD, _DOMINANT, _FEWEST_POSITIVES = 0.98, 5.0, 20
_SURE = 4.0  # Standard errors.
_LABEL_SHIFT, _NUMBER_SHIFT, _MORE_UNKNOWN = 0.1, 0.5, 0.3


def findings(
    prepared: Prepared,
    kept: Validated,
    baselines: Mapping[str, Validated],
    importance: Mapping[str, Mapping[str, float]],
) -> list[str]:
    giveaways = prepared.metadata.get("giveaways", [])
    found = [f"Leak: {quoted(name)} alone gives the label away." for name in giveaways]
    labels = prepared.parts["valid"]["labels"].reshape(prepared.rows("valid"), -1)
    for target, values in zip(kept.objective.targets, labels.T, strict=True):
        if not giveaways:
            found += _leak(target, kept, importance)
        found += _weakness(target, kept, baselines, values[~np.isnan(values)])
        found += _label_drift(target, prepared, values)
    return [*found, *_column_drift(prepared)]


def _leak(
    target: Target, kept: Validated, importance: Mapping[str, Mapping[str, float]]
) -> Iterator[str]:
    key = target.quality_metric
    if not interval(kept.resampled[key])[0] > _TOO_GOOD:
        return
    first, *others = sorted(importance, key=lambda name: -importance[name][key])
    names = [
        name
        for name in (first, *others[:2])
        if _DOMINANT * importance[name][key] >= importance[first][key]
    ]
    yield (
        f"Possible leak: {quoted(target.name)} is predicted almost perfectly, mostly from "
        f"{' and '.join(map(quoted, names))}. Check what is known at the time of a prediction."
    )


def _weakness(
    target: Target, kept: Validated, baselines: Mapping[str, Validated], labels: np.ndarray
) -> Iterator[str]:
    rarer = min(labels.sum(), len(labels) - labels.sum()) if target.is_binary else len(labels)
    if rarer < _FEWEST_POSITIVES:
        what = "the rarer class of " if target.is_binary else ""
        start = f"Only {rarer:.0f} validation rows have {what}"
        yield f"{start}{quoted(target.name)}, so its metrics say little."
        return
    for name, baseline in baselines.items():
        low, high = interval(
            baseline.resampled[target.loss_metric] - kept.resampled[target.loss_metric]
        )
        if not low > 0:
            verdict = "worse" if high < 0 else "not measurably better"
            rival = "always predicting its mean" if name == "mean_label" else name.replace("_", " ")
            yield f"For {quoted(target.name)}, the model is {verdict} than {rival}."
            return


def _label_drift(target: Target, prepared: Prepared, labels: np.ndarray) -> Iterator[str]:
    weights = prepared.parts["valid"].get("weights", np.ones(len(labels))) * ~np.isnan(labels)
    if not (total := weights.sum(dtype=float)):
        return
    mean = float((np.nan_to_num(labels) * weights).sum(dtype=float) / total)
    error = target.scale * math.sqrt(np.square(weights, dtype=float).sum()) / total
    unit = min(target.mean, 1 - target.mean) if target.is_binary else target.scale
    if abs(mean - target.mean) > max(_SURE * error, _LABEL_SHIFT * unit):
        yield (
            f"Drift: the mean of {quoted(target.name)} is {target.mean:.4g} in training, and "
            f"{mean:.4g} in validation."
        )


def _column_drift(prepared: Prepared) -> Iterator[str]:
    features, numbers = prepared.features, prepared.parts["valid"]["numbers"]
    numbers, shifted = numbers[:: math.ceil(len(numbers) / 2**15)], []
    for i, name in enumerate(features.schema.names(NUMERIC)):
        if count := len(values := numbers[~np.isnan(numbers[:, i]), i]):
            mean, scale = features.dense.scaling[2:, i]
            if abs(values.mean(dtype=float) - mean) / scale > max(
                _NUMBER_SHIFT, _SURE / math.sqrt(count)
            ):
                shifted.append(name)
    if shifted:
        names = ", ".join(map(quoted, shifted[:5]))
        yield f"Drift: the validation rows have other values of {names}."
    if prepared.settings.id_map == "vocabulary" and len(numbers) >= 100:
        shares = prepared.metadata["unknown_shares"].values()
        new = [
            f"{quoted(name)} ({valid:.0%})"
            for name, train, valid in zip(features.id_columns, *shares, strict=True)
            if valid - train > _MORE_UNKNOWN
        ]
        if new:
            yield f"Drift: many validation rows have a new {', '.join(new[:5])}."
