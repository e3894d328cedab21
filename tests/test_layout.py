"""Rules of the source tree that import-linter cannot check."""

import ast
import re

from tests.commands import ROOT

PACKAGE = ROOT / "src/jagrec"
# Public despite the underscore, or the only way into Numba's code generation.
ALLOWED = {"_asdict", "_fields", "_field_defaults", "_make", "_replace", "_exit", "_getvalue"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ALLOWED


def is_own(value):
    if isinstance(value, ast.Call):
        return isinstance(value.func, ast.Name) and value.func.id in ("super", "type")
    return isinstance(value, ast.Name) and value.id in ("self", "cls")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and is_own(node.value):
                yield node.attr


def used_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node.value):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant) and not is_own(owner):
                yield name.value


def test_no_module_uses_the_private_names_of_another():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        foreign = set(filter(is_private, used_names(tree))) - set(defined_names(tree))
        if foreign and path.name != "torch_compat.py":
            found.append(f"{path.relative_to(PACKAGE)}: {' '.join(sorted(foreign))}")
    assert not found, "\n".join(found)


def test_the_root_has_no_loose_modules():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "__main__.py"]


SYSTEM_MODULES = {"fcntl", "resource", "termios", "pwd", "select", "mmap", "msvcrt", "psutil"}
SYSTEM_NAMES = re.compile(
    r"sys\.platform|platform\.(?!python_version).*|socket\.(?!gethostname).*"
    r"|filelock\.(?!Timeout).*"
    r"|signal\.(SIG(?!INT|TERM).*|alarm|set.*|pthread.*)|ctypes\.(c_u?long|windll)"
    r"|os\.(name|fork|register_at_fork|kill.*|exec.*|mkfifo|memfd.*|sched_.*|posix_.*|sysconf"
    r"|uname|get.?[ug]id|.*xattr|p(read|write)|statvfs|setsid|(sym)?link|O_.*)"
    r"|(/proc|/sys|/dev|/tmp|/var|/bin)(/.*)?|LD_PRELOAD|llvm\.(x86|aarch64).*"
)


def system_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from SYSTEM_MODULES.intersection(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from SYSTEM_MODULES & {node.module}
            yield from filter(
                SYSTEM_NAMES.fullmatch, (f"{node.module}.{a.name}" for a in node.names)
            )
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield from filter(SYSTEM_NAMES.fullmatch, [f"{node.value.id}.{node.attr}"])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from filter(SYSTEM_NAMES.fullmatch, [node.value])


def test_only_machine_and_support_know_the_operating_system():
    found = {
        f"{path.relative_to(PACKAGE).as_posix()}: {name}"
        for path in PACKAGE.rglob("*.py")
        for name in system_names(ast.parse(path.read_bytes()))
    }
    assert {"machine/pages.py: fcntl", "machine/system.py: /proc/self/statm"} < found
    outside = {line for line in found if not line.startswith(("machine/", "support/"))}
    assert not outside
