"""Read the files in which Linux describes itself."""

from pathlib import Path


def system_fact(file: str, name: str, root: Path = Path("/")) -> str | None:
    """Return the value of the line "name: value" in a file under /proc."""
    lines = read_text(root / "proc" / file).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def read_text(path: Path) -> str:
    """Return a file's text, or "" if the system has no such file or hides it."""
    try:
        return path.read_text("utf-8", errors="replace").strip()
    except OSError:
        return ""
