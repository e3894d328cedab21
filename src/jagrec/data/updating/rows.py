"""Prepare labelled rows with a trained model's features, which gain the new ids."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jagrec.data import learnt
from jagrec.data.columns.schema import TIME
from jagrec.data.columns.speller import Speller
from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.features import Features
from jagrec.data.preparing import fitting, splits
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.preparing.newcomers import packed
from jagrec.data.preparing.prepared import Prepared, parts_of
from jagrec.data.preparing.staging import Inputs, Staged, blank_state
from jagrec.data.side_tables import SideTables, refreshed
from jagrec.data.updating import popularity
from jagrec.data.updating.admission import Admission, Ledger, Rules, admit, with_ids
from jagrec.data.updating.mistakes import FEWEST_TO_JUDGE, SeenIds, changed_ids, refuse
from jagrec.data.updating.update import State, Update, checksum_of
from jagrec.data.vocabulary import VocabularyIndex, vacancies
from jagrec.support.errors import InputError, quoted

_VALID_FRACTION = 0.1
_IMPLAUSIBLE, _MANY_LABELS = 1e-6, 2000


@dataclass(frozen=True)
class RowUpdate(Update):
    final: Features  # Also with the ids that only the held-out rows bring, but not their events.
    is_held_out: np.ndarray  # For each row of the training sources, and then of the others.
    training_rows: int  # Of those sources.


def prepare_rows(
    features: Features,
    speller: Speller,
    state: State,
    config: DataConfig,
    inputs: tuple[Inputs, Inputs],
    rules: Rules,
    options: tuple[bool, bool],
    folder: Path,
    report: Report,
) -> RowUpdate:
    """Read the new rows into `folder`. `options` are whether to refit, and to force."""
    (train, valid), (refit, force), schema = inputs, options, features.schema
    lookups = refreshed(features.lookups, schema, config, [*train.sources, *valid.sources])
    if not valid.sources:
        config = replace(config, valid_fraction=config.valid_fraction or _VALID_FRACTION)
    sides = SideTables(config, lookups=lookups)
    staged = Staged(folder, config, inputs, sides, blank_state(schema, config, sides), speller)
    staged.finish(report)
    notices = [staged.bad_rows.notice()] if staged.bad_rows.count else []
    if staged.bad_rows.count > staged.rows:
        raise InputError(f"most rows are bad, so skipping them will not do. {notices[0]}")
    split, marks = splits.choose_split(staged)[0], staged.marks()
    times, name = schema.names(TIME), state.facts["event_time"]
    time = times.index(name) if name else None
    clock = splits.training_times(staged, time)
    by_source = [] if clock is None else np.split(clock, staged.source_bounds[1:-1])
    column = None if time is None else schema.of_kind(TIME)[time]
    mistakes = learnt.mistakes_in(train.sources, marks, by_source, column, state.facts["learnt"])
    refuse(mistakes, force)

    tally = fitting.tally(staged, split, report)
    growth = _Growth(replace(features, lookups=lookups), staged, tally, state, rules, refit)
    mistakes += _changed_columns(growth, staged, tally, state)
    notices += refuse([*mistakes, *_constant_labels(features, tally, train.origin)], force)
    (first, rows), (final, final_rows) = growth.features(False), growth.features(refit)
    (ready := ArrayFiles(folder / "ready", {})).folder.mkdir()
    fitted = fitting.Fitted(first, None, rows, {}, None if staged.hasher else final_rows)
    fitting.write(staged, split, fitted, time, ready, report)
    parts = parts_of(ready)
    if first.history is not None:
        first = replace(first, history=first.history.with_rows(parts["train"]))
    stored, arrays = first.to_stored()
    metadata = {
        "settings": asdict(config),
        "split": None if valid.sources else split.method,
        "features": stored,
        "notices": notices,
        "skipped_rows": staged.bad_rows.count,
        "arrays": ready.index,
        "tensors_crc32": checksum_of(arrays),
    }
    facts = {
        "learnt": learnt.learnt_from(train.sources, marks, clock, state.facts["learnt"]),
        "unknown_shares": growth.unknown_shares,
        "shares_are_of_later_rows": True,
        "popularity": growth.scalings,
        "rows": state.facts["rows"] + split.rows - split.valid_rows * (not refit),
    }
    named = dict(zip(features.id_columns, growth.admissions, strict=False))
    ledgers = [one.ledger.to_stored(f"ids-{i}") for i, one in enumerate(growth.admissions)]
    day = {
        "rows": staged.training_rows,
        "new_ids": {name: int(one.is_new.sum()) for name, one in named.items()},
        "evictions": {name: len(one.freed) for name, one in named.items()},
        "drift": _drift(features, tally, growth.unknown_shares),
    }
    return RowUpdate(
        Prepared(metadata, arrays, parts),
        state | State(facts, {name: array for one in ledgers for name, array in one.items()}),
        dict(zip(features.id_columns, growth.freed, strict=False)),
        day,
        replace(final, history=first.history),
        np.concatenate(list(split.masks(staged.files))),
        staged.training_rows,
    )


class _Growth:
    """The vocabularies' admissions. Hashed or mapped ids have none."""

    def __init__(
        self,
        features: Features,
        staged: Staged,
        tally: fitting.Tally,
        state: State,
        rules: Rules,
        refit: bool,
    ) -> None:
        self.before, self._rules = features, rules
        self.seen = [] if staged.hasher else [one.values() for one in staged.dictionaries]
        self.counts, self._held = (np.split(one, tally.bases[1:-1]) for one in tally[1:3])
        self.admissions: list[Admission] = []
        self.freed: list[np.ndarray] = []
        self.unknown_shares: list[float] = []
        for i, (vocabulary, seen) in enumerate(zip(features.vocabularies, self.seen, strict=False)):
            ledger = Ledger.stored(state.arrays, f"ids-{i}", len(vocabulary.values))
            own = rules._replace(most=rules.most and rules.most - vocabulary.unknown_rows)
            counts = self.counts[i] + self._held[i] * refit
            self.admissions.append(found := admit(vocabulary.values, ledger, seen, counts, own))
            self.freed.append(found.freed + vocabulary.unknown_rows)
            self.unknown_shares.append(found.unknown_share(counts))
        self.scalings = state.facts.get("popularity") or {
            str(i): popularity.scaling_of(values[one.unknown_rows : len(one)], state.facts["rows"])
            for i, values in features.dense.popularity_by_column().items()
            for one in [features.vocabularies[i]]
        }

    def features(self, with_held_out: bool) -> tuple[Features, np.ndarray]:
        """Return them, and the row of each staged code. Tables have the same size either way."""
        features, rows = self.before, [np.empty(0, np.int32)]
        vocabularies, popular = list(features.vocabularies), features.dense.popularity_by_column()
        for i, found in enumerate(self.admissions):
            counts = self.counts[i] + self._held[i] * with_held_out
            is_late = found.is_new & (
                (found.earlier + counts < self._rules.min_count) | (counts == 0)
            )
            late = found.places[is_late]
            vocabulary = replace(vocabularies[i], values=with_ids(found.ids, late, vacancies(late)))
            vocabularies[i] = vocabulary
            rows.append(VocabularyIndex([vocabulary]).rows(self.seen[i]))
            if i in popular:
                values = np.zeros(popularity.with_room(len(vocabulary)), np.float32)
                values[: len(popular[i])] = popular[i][: len(values)]
                values[self.freed[i]], has_row = 0, (found.places >= 0) & ~is_late
                about = rows[-1], counts + found.earlier * found.is_new, found.is_new
                own, more, is_new = (one[has_row] for one in about)
                popular[i] = popularity.counted(values, own, more, is_new, self.scalings[str(i)])
        history = features.history
        if history is not None and self.freed:  # A row's next owner has none of these events.
            items = np.where(np.isin(history.items, self.freed[history.item]), 0, history.items)
            history = replace(history, items=items.astype(np.int32))
        dense = replace(features.dense, **packed(popular))
        grown = replace(features, vocabularies=vocabularies, dense=dense, history=history)
        return grown, np.concatenate(rows)


def _changed_columns(
    growth: _Growth, staged: Staged, tally: fitting.Tally, state: State
) -> Iterator[str]:
    """A word among numbers is an error of parsing. These are the changes that would parse."""
    schema, origin, features = staged.schema, staged.train.origin, growth.before
    usual, is_sure = state.facts["unknown_shares"], state.facts.get("shares_are_of_later_rows")
    for i, (name, seen) in enumerate(zip(features.id_columns, growth.seen, strict=False)):
        known, share = features.vocabularies[i].values, growth.unknown_shares[i]
        ids = SeenIds(name, known, seen, growth.counts[i], share)
        yield from changed_ids(origin, ids, usual[i], bool(is_sure))
    numbers = tally.moments["numbers"]
    for i, (name, _) in enumerate(schema.number_inputs):
        was_whole = i not in features.dense.flagged and name in schema.numeric_names
        if was_whole and not numbers.count[i] and numbers.missing[i] >= FEWEST_TO_JUDGE:
            yield f"{origin}: column {quoted(name)} is empty, which it never was in training."


def _constant_labels(features: Features, tally: fitting.Tally, origin: str) -> Iterator[str]:
    """As when the day's clicks have not arrived. The held-out rows would agree with them."""
    moments = tally.moments["labels"]
    least, most, *_ = moments.scaling()
    for i, label in enumerate(features.schema.labels):
        rate, rows = features.label_means[i], int(moments.count[i])
        chance = (rate if most[i] else 1 - rate) ** rows if label.is_binary else rows < _MANY_LABELS
        if rows and least[i] == most[i] and chance < _IMPLAUSIBLE:
            yield (
                f"{origin}: the label {quoted(label.name)} is {most[i]:g} in all {rows:,} rows, "
                f"and its mean was {rate:.3g} in the first run."
            )


def _drift(features: Features, tally: fitting.Tally, unknown: list[float]) -> dict[str, Any]:
    """Return the shares of unknown ids, and the means' shifts in the first run's deviations."""
    schema, numbers, labels = features.schema, tally.moments["numbers"], tally.moments["labels"]
    (_, _, means, scales), now = features.dense.scaling, numbers.scaling()[2]
    shifts = {
        name: float((now[i] - means[i]) / scales[i])
        for i, name in enumerate(schema.numeric_names)
        if numbers.count[i]
    }
    of_labels = (labels.scaling()[2] - features.label_means) / features.label_scales
    shifts |= {
        label.name: float(shift) for label, shift in zip(schema.labels, of_labels, strict=True)
    }
    return {"unknown_ids": dict(zip(features.id_columns, unknown, strict=False)), "shifts": shifts}
