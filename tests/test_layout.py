"""Rules of the source tree that import-linter cannot check."""

import ast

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
        tree = ast.parse(path.read_text())
        foreign = set(filter(is_private, used_names(tree))) - set(defined_names(tree))
        if foreign and path.name != "torch_compat.py":
            found.append(f"{path.relative_to(PACKAGE)}: {' '.join(sorted(foreign))}")
    assert not found, "\n".join(found)


def test_the_root_has_no_loose_modules():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "__main__.py"]
