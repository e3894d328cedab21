"""One pass over the training files, which infers the schema."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jagrec.data.columns import format_1, inference, text, vectors
from jagrec.data.columns.labels import LabelCounts
from jagrec.data.columns.profile import Profile
from jagrec.data.columns.schema import (
    CATEGORICAL,
    HISTORY,
    IGNORED,
    LABEL,
    MULTI_VALUED,
    NUMERIC,
    SETTING_OF,
    TEXT,
    TIME,
    VECTOR,
    WEIGHT,
    Column,
    Schema,
)
from jagrec.data.config import DataConfig
from jagrec.data.id_rules import FORMAT_1, rules_of
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block, check_names, key_of, no_column
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.layouts import USUAL_LABELS, Layout
from jagrec.data.reading.listing import natural_order
from jagrec.data.reading.sources import Source, prefetched
from jagrec.data.values.python_values import PythonValues, SparseValues, UnreadableValueError
from jagrec.support.errors import InputError, quoted
from jagrec.support.settings import flag

_MOST_HELD_VALUES = 64
Report = Callable[[str, int], None]  # Is told of a stage, and the rows that it has done.


@dataclass
class Survey:
    """Profiles the columns whose kind is not given, and then makes the schema."""

    config: DataConfig
    origin: str  # What messages call all the sources.
    bad_rows: BadRows
    join_keys: Sequence[str] = ()
    joined: Sequence[Column] = ()  # Of side tables, which have a survey of their own.
    rows: int = 0
    format: str = ""  # Of the first file.
    decimal_mark: str | None = None
    layout: Layout = field(default_factory=Layout)
    list_separators: dict[str, str | None] = field(default_factory=dict)  # By key.
    names: dict[str, str] = field(default_factory=dict)  # By key, as the first file spells them.
    profiles: dict[str, Profile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rules = rules_of(self.config.id_rules)
        self._labels: dict[str, LabelCounts] = {}
        self._dims: dict[str, int] = {}  # Of vectors, by key.
        self._held: dict[tuple[str, str | None], list[object]] = {}  # By key and decimal mark.

    def run(self, sources: Sequence[Source], report: Report, most_rows: int | None = None) -> None:
        """Profile all columns for `most_rows`, or else those of unknown kind for all rows."""
        self._read(sources, report, most_rows)
        for (key, mark), values in self._held.items():
            self.profiles[key].add(PythonValues(values), mark)
        self._held.clear()

    def _read(self, sources: Sequence[Source], report: Report, most_rows: int | None) -> None:
        for source in sources:
            for block in self.blocks(source):
                self._add_columns(block)
                self.bad_rows.add(block, block.faults)
                given = {key for key, (kind, _) in self._given().items() if kind != TIME}
                keys = [key for key in self.names if most_rows or key not in given]
                try:
                    self._count_labels(block)
                    self._measure_vectors(block)
                    for key in keys:
                        self._profile(block, key)
                except UnreadableValueError as error:
                    raise block.located(error) from None
                is_open = any(counts.needs_all_rows for counts in self._labels.values())
                if not (keys or block.may_omit_columns or is_open or 0 in self._dims.values()):
                    break
                self.rows += len(block)
                report("Inspecting", self.rows)
                if most_rows and self.rows >= most_rows:
                    return

    def schema(self) -> tuple[Schema, list[str]]:
        """Return the schema, which has no label if none was named or found, and notices."""
        config, given = self.config, self._given()
        for name in self._named():
            if self._key(name) not in self.names:
                raise no_column(self.origin, name, self.names.values())
        columns, notices = [], []
        as_numbers = set(map(self._key, config.numeric))
        labels = {
            key: self._counts_of(key).label(self.names[key], key in as_numbers)
            for key in self._label_keys()
        }
        for key in sorted(self.names, key=natural_order):
            name, notice = self.names[key], None
            profile = self.profiles.get(key) or self._new_profile()
            kind, reason = given.get(key, (None, ""))
            if key in labels and kind is None:
                found, notice = [Column(name, LABEL, "its name")], "is taken as the label."
            elif kind is None:
                found, notice = inference.infer(name, profile, self.rows, self._rules)
            elif kind == TIME:
                found = [inference.time_column(name, profile, reason)]
            elif kind in (TEXT, HISTORY, VECTOR):
                found = self._of_a_form(name, kind, reason)
            else:
                found = [Column(name, kind, reason)]
                if kind == IGNORED and reason != flag("ignore"):
                    notice = f"is left out, by {reason}."
            separator = config.list_separator or self.list_separators.get(key)
            columns += [replace(column, list_separator=separator) for column in found]
            notices += [f"column {quoted(name)} {notice}"] if notice else []
            if (
                key in labels
                and not labels[key].is_binary
                and not (config.task or key in as_numbers)
            ):
                notices.append(
                    f"column {quoted(name)} has many numbers, so it is predicted as a quantity. "
                    "For two classes, pass --threshold."
                )
        columns += self.joined
        columns.sort(key=lambda column: natural_order(self._key(column.name)))
        logged = self.layout.numbers_are_logged
        mark = config.decimal or ("," if self.decimal_mark == "," else None)
        spelling = self._separator, logged, config.header, config.date_order, mark
        user, item = (n and self.names[self._key(n)] for n in self._actors)
        schema = Schema(columns, list(labels.values()), *spelling, user=user, item=item)
        schema = replace(schema, join_keys=[self.names[self._key(n)] for n in self.join_keys])
        if self._rules is FORMAT_1:
            accents = config.accents or format_1.installed_form()
            schema = replace(schema, id_rules=FORMAT_1.version, accents=accents)
        return schema, notices

    def _of_a_form(self, name: str, kind: str, reason: str) -> list[Column]:
        if kind == VECTOR:
            if not 0 < (dim := self._dims.get(self._key(name), 0)) <= vectors.MOST_ELEMENTS:
                raise InputError(
                    f"{self.origin}: the vectors of {quoted(name)} have {dim:,} numbers. They can "
                    f"have 1 to {vectors.MOST_ELEMENTS:,}."
                )
            return [Column(name, VECTOR, reason, dim=dim)]
        found = [Column(name, MULTI_VALUED, reason, form=kind)]
        if kind == TEXT and (encoder := self.config.text_encoder):
            dim = text.encoder_named(encoder).dim
            found.append(Column(name, VECTOR, flag("text_encoder"), dim=dim, encoder=encoder))
        return found

    def _measure_vectors(self, block: Block) -> None:
        for key in map(self._key, self.config.vector):
            if not self._dims.get(key):
                self._dims[key] = vectors.usual_length(block.values(key))

    @property
    def _actors(self) -> tuple[str | None, str | None]:
        config = self.config
        return (None, None) if config.is_for_retrieval else (config.user, config.item)

    @property
    def _separator(self) -> str:
        return self.config.list_separator or "|"

    def blocks(self, source: Source) -> Iterator[Block]:
        expected = Expected(self._named(), rules=self._rules, only_examples=True)
        needed = [name for name in self._named() if name != self._label_list]
        return prefetched(source.blocks(self.config, expected, needed))

    def _profile(self, block: Block, key: str) -> None:
        """Add a column to its profile. Sparse ones are buffered, since each call has a cost."""
        if key not in self.profiles:
            self.profiles[key] = self._new_profile()
        if block.name_for(key) is None:
            return
        values, mark = block.values(key), block.decimal_mark
        if isinstance(values, SparseValues):
            held = self._held.setdefault((key, mark), [])
            held += values.present.objects
            if len(held) < _MOST_HELD_VALUES and len(values.present) <= len(block) / 10:
                return
            values = PythonValues(self._held.pop((key, mark)))
        self.profiles[key].add(values, mark)

    def _new_profile(self) -> Profile:
        return Profile(self._separator, self.config.date_order, self._rules.keeps_words)

    @property
    def _label_list(self) -> str | None:
        """The label's name, if it may be meant as several."""
        return next((name for name in self.config.labels if "," in name), None)

    def _add_columns(self, block: Block) -> None:
        if self._label_list and len(block) and block.name_for(self._label_list) is None:
            raise InputError(
                f"--label is {quoted(self._label_list)}, and {block.origin} has no such column. "
                "For several labels, repeat --label."
            )
        if not self.names:
            self.layout, self.format = block.layout, block.format
            self.decimal_mark = block.decimal_mark
        if block.declared:  # Later blocks of libsvm have more columns.
            self.layout = replace(self.layout, kinds={**block.declared.kinds, **self.layout.kinds})
        for name in block.columns:
            self.names.setdefault(key := self._key(name), name)
            if key not in self.list_separators:
                self.list_separators[key] = block.list_separator(name)
        check_names(list(self.names.values()), block.origin)

    def _label_keys(self) -> list[str]:
        """Return the keys of the columns that are named as labels, or of one with a usual name."""
        given = self._given()
        if self.config.labels:
            return list(dict.fromkeys(map(self._key, self.config.labels)))
        named = [key for key, (kind, _) in given.items() if kind == LABEL]
        keys = named or [key for key in USUAL_LABELS if key in self.names and key not in given]
        return keys if len(keys) == 1 else []

    def _counts_of(self, key: str) -> LabelCounts:
        if key not in self._labels:
            self._labels[key] = LabelCounts(self.config, len(self._label_keys()) == 1)
        return self._labels[key]

    def _count_labels(self, block: Block) -> None:
        keys = self._label_keys()
        if self.config.task != "regression" and (self.config.threshold is None or keys[1:]):
            for key in filter(block.name_for, keys):
                self._counts_of(key).add(block.values(key), block.decimal_mark)

    def _key(self, name: str) -> str:
        alias = self.layout.aliases.get(key_of(name))
        return alias if alias in self.names else key_of(name)

    def _declared(self) -> Iterator[tuple[str, str, str]]:
        """Yield each name in the settings, with its kind and its flag."""
        config, labels = self.config, set(map(key_of, self.config.labels))
        yield from ((name, LABEL, flag(LABEL)) for name in config.labels)
        if config.weight is not None:
            yield config.weight, WEIGHT, flag(WEIGHT)
        for name, setting in zip(self._actors, ("user", "item"), strict=True):
            if name is not None:
                yield name, CATEGORICAL, flag(setting)
        for kind, setting in SETTING_OF.items():
            for name in getattr(config, setting):
                if not (kind == NUMERIC and len(labels) > 1 and key_of(name) in labels):
                    yield name, kind, flag(setting)

    def _named(self) -> list[str]:
        return [*(name for name, _, _ in self._declared()), *self.join_keys]

    def _given(self) -> dict[str, tuple[str, str]]:
        """Return the kinds that the user or a known layout has set, with the reasons."""
        declared: dict[str, tuple[str, str]] = {}
        for name, kind, reason in self._declared():
            other_kind, other = declared.setdefault(self._key(name), (kind, reason))
            if other != reason and (other_kind, reason) != (CATEGORICAL, flag(CATEGORICAL)):
                raise InputError(f"column {quoted(name)} is named by both {other} and {reason}.")
        kinds = dict(self.layout.kinds)
        if self.layout.label and self.config.label is None:
            kinds[self.layout.label] = LABEL
        reason = f"{self.layout.title}'s layout"
        return {key: (kind, reason) for key, kind in kinds.items() if key in self.names} | declared
