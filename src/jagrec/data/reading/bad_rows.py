"""What happens to rows that cannot be read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jagrec.data.reading.block import Block, Fault
from jagrec.support.errors import InputError

_LISTED_ROWS = 5


class BadRowError(InputError):
    """It describes the first of its `lines`, which are all those of a block that are bad."""

    def __init__(self, message: str, lines: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.lines = lines


@dataclass
class BadRows:
    """Raises at the first bad row, or counts them."""

    are_skipped: bool | None  # None where skipping is not an option.
    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, block: Block, faults: Sequence[Fault]) -> None:
        if not faults:
            return
        by_line = sorted(dict(reversed(faults)).items())
        if not self.are_skipped:
            message = block.describe(by_line[0])
            are_few = len(by_line) <= max(len(block) / 5, 2)  # Or else a setting is at fault.
            if are_few and self.are_skipped is False:
                message += " --skip-bad-rows leaves such rows out."
            raise BadRowError(message, [line for line, _ in by_line])
        self.count += len(by_line)
        self.first += map(block.describe, by_line[: _LISTED_ROWS - len(self.first)])

    def notice(self, fate: str = "skipped") -> str:
        title = f"{self.count:,} bad {'rows' if self.count > 1 else 'row'} {fate}:"
        listed = [*self.first, "..."] if self.count > len(self.first) else self.first
        return "\n  ".join([title, *listed])
