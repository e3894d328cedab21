"""One pass over the training files, which settles what each column is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jagrec.data.columns import inference
from jagrec.data.columns.profile import Profile
from jagrec.data.columns.schema import LABEL, SETTING_OF, TIME, WEIGHT, Column, Schema
from jagrec.data.config import DataConfig
from jagrec.data.reading.block import Block, check_names, key_of, no_column
from jagrec.data.reading.forms import USUAL_LABELS, Expected
from jagrec.data.reading.layouts import Layout
from jagrec.data.reading.scanning import BadRows, ahead, checked, without_blank_rows
from jagrec.data.reading.sources import Source, natural_order
from jagrec.errors import InputError, quoted
from jagrec.settings import flag

Report = Callable[[str, int], None]  # Is told of a stage, and the rows that it has done.


@dataclass
class Survey:
    config: DataConfig
    bad_rows: BadRows
    rows: int = 0
    format: str = ""  # Of the first file.
    decimal_mark: str | None = None
    layout: Layout = field(default_factory=Layout)
    list_separators: dict[str, str] = field(default_factory=dict)  # By key.
    names: dict[str, str] = field(default_factory=dict)  # By key, as the first file spells them.
    profiles: dict[str, Profile] = field(default_factory=dict)

    def run(self, sources: Sequence[Source], report: Report, most_rows: int | None = None) -> None:
        """With `most_rows`, every column is profiled. Without, those that need it are, in full."""
        for source in sources:
            for block in self.blocks(source):
                self._note_columns(block)
                self.bad_rows.note(block, block.faults)
                settled = {key for key, (kind, _) in self._given().items() if kind != TIME}
                keys = [key for key in self.names if most_rows or key not in settled]
                if not keys and not block.may_omit_columns:
                    break
                for key in keys:
                    profile = self.profiles.setdefault(key, self._new_profile())
                    if block.name_for(key):
                        profile.add(block.cells(key), block.mark_of(key))
                self.rows += len(block)
                report("Inspecting", self.rows)
                if most_rows and self.rows >= most_rows:
                    return

    def schema(self) -> tuple[Schema, list[str]]:
        """And notices for the user. The schema has no label if none was named or found."""
        config, given = self.config, self._given()
        for name in self._named():
            if self._key(name) not in self.names:
                raise no_column(", ".join(config.data), name, self.names.values())
        columns, notices = [], []
        usual = [key for key in USUAL_LABELS if key in self.names and key not in given]
        for key in sorted(self.names, key=natural_order):
            name, notice = self.names[key], None
            profile = self.profiles.get(key) or self._new_profile()
            kind, reason = given.get(key, (None, ""))
            if usual == [key] and not any(kind == LABEL for kind, _ in given.values()):
                column, notice = Column(name, LABEL, "its name"), "is taken as the label."
            elif kind is None:
                column, notice = inference.infer(name, profile, self.rows)
            elif kind == TIME:
                column = inference.time_column(name, profile, reason)
            else:
                column = Column(name, kind, reason)
            columns.append(replace(column, list_separator=self.list_separators.get(key)))
            notices += [f"column {quoted(name)} {notice}"] if notice else []
        task, logged = config.task or "binary", self.layout.numbers_are_logged
        mark = config.decimal or ("," if self.decimal_mark == "," else None)
        spelling = config.header, config.date_order, mark
        return Schema(columns, task, config.threshold, self._separator, logged, *spelling), notices

    @property
    def _separator(self) -> str:
        return self.config.list_separator or "|"

    def blocks(self, source: Source) -> Iterator[Block]:
        blocks = source.blocks(self.config, Expected(self._named()))
        blocks = checked(blocks, source.origin, self._named(), source.may_be_empty)
        return ahead(map(without_blank_rows, blocks))

    def _new_profile(self) -> Profile:
        return Profile(self._separator, self.config.date_order)

    def _note_columns(self, block: Block) -> None:
        if not self.names:
            self.layout, self.format = block.layout, block.format
            self.decimal_mark = block.decimal_mark
        self.list_separators = {**block.list_separators, **self.list_separators}
        for name in block.columns:
            self.names.setdefault(self._key(name), name)
        check_names(list(self.names.values()), block.origin)

    def _key(self, name: str) -> str:
        alias = self.layout.aliases.get(key_of(name))
        return alias if alias in self.names else key_of(name)

    def _declared(self) -> Iterator[tuple[str, str, str]]:
        """Each name in the settings, with its kind and its flag."""
        for kind in LABEL, WEIGHT:
            if (name := getattr(self.config, kind)) is not None:
                yield name, kind, flag(kind)
        for kind, setting in SETTING_OF.items():
            yield from ((name, kind, flag(setting)) for name in getattr(self.config, setting))

    def _named(self) -> list[str]:
        return [name for name, _, _ in self._declared()]

    def _given(self) -> dict[str, tuple[str, str]]:
        """The kinds that the user or a known layout has set, with the reasons."""
        declared: dict[str, tuple[str, str]] = {}
        for name, kind, reason in self._declared():
            if (other := declared.setdefault(self._key(name), (kind, reason))[1]) != reason:
                raise InputError(f"column {quoted(name)} is named by both {other} and {reason}.")
        kinds = dict(self.layout.kinds)
        if self.layout.label and self.config.label is None:
            kinds[self.layout.label] = LABEL
        reason = f"{self.layout.title}'s layout"
        return {key: (kind, reason) for key, kind in kinds.items() if key in self.names} | declared
