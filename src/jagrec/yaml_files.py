"""Read the YAML, or JSON, that people write by hand."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from jagrec.errors import InputError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML follows an older standard, in which 1e6 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)

_read_once = functools.cache(Path.read_bytes)  # A pipe gives its text only to the first reader.


def read_yaml(path: Path) -> Any:
    try:
        data = path.read_bytes() if path.is_file() else _read_once(path)
        # JSON may be indented by tabs, and YAML may not.
        return yaml.load(data.replace(b"\t", b" ") if path.suffix == ".json" else data, _Loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces." * ("'\\t'" in str(error.problem))
        raise InputError(f"{path}, line {line}: this is not YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not YAML: it is not text in UTF-8. Save it as that.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}.") from None
