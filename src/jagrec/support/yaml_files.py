"""Read the YAML, or JSON, that people write by hand."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from jagrec.support.errors import InputError
from jagrec.support.text import decode

_DEEPEST_NESTING, _MOST_REPEATED_VALUES = 64, 100_000


class _LimitError(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._depth = self._repeated = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # Values and levels, aliases expanded.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Check the limits. Aliases of aliases let a few lines stand for billions of values."""
        event = self.peek_event()
        self._depth += 1
        self._check_limits(self._depth, event.start_mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            values, levels = self._sizes.get(node, (0, _DEEPEST_NESTING + 1))  # It holds itself.
            self._repeated += values
            self._check_limits(self._depth + levels, event.start_mark)
        elif isinstance(node, yaml.ScalarNode):
            self._sizes[node] = 1 + len(node.value) // 100, 1
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            parts = itertools.chain.from_iterable(node.value) if is_mapping else node.value
            counts, depths = zip((0, 0), *(self._sizes[part] for part in parts), strict=True)
            self._sizes[node] = 1 + sum(counts), 1 + max(depths)
        return node

    def _check_limits(self, depth: int, mark: Any) -> None:
        if depth > _DEEPEST_NESTING:
            problem = f"values are nested over {_DEEPEST_NESTING} levels deep"
            raise _LimitError(problem=problem, problem_mark=mark)
        if self._repeated > _MOST_REPEATED_VALUES:
            problem = f"aliases repeat over {_MOST_REPEATED_VALUES:,} values"
            raise _LimitError(problem=problem, problem_mark=mark)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key.value, str)):
            if key.value in seen:
                problem = f"'{key.value}' is given twice"
                if key.value == "label":
                    problem += ". A model has one --label, so put the others in 'ignore'"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows an older standard, in which 1e6 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)

_read_once = functools.cache(Path.read_bytes)  # A pipe gives its text only to the first reader.


def read_yaml(path: Path) -> Any:
    try:
        text = decode(path.read_bytes() if path.is_file() else _read_once(path)).text
        # JSON may be indented by tabs, and YAML may not.
        return yaml.load(text.replace("\t", " ") if path.suffix == ".json" else text, _Loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if isinstance(error, _LimitError):
            raise InputError(f"{path}, line {line}: {error.problem}, which is the limit.") from None
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}, line {line}: this is not YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not YAML: it is not text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}.") from None
