"""Run the command line, and Python snippets, from tests."""

import contextlib
import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from jagrec.cli import main

ROOT = Path(__file__).parents[1]
COMPILING = "Compiling kernels for this machine. Later runs reuse them.\n"  # Only if cold.


class Result(NamedTuple):
    status: int
    out: str
    err: str


def jagrec(*arguments):
    """In this process, which saves importing torch again."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["jagrec", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue().replace(COMPILING, ""))


def refusal(*arguments):
    """The one message of a command that must exit with status 2."""
    result = jagrec(*arguments)
    assert result.status == 2, result
    (message,) = [line for line in result.err.splitlines() if line.startswith("error: ")]
    assert result.err.endswith(message + "\n")
    return message


def generate(path, rows, seed=0):
    assert jagrec("data", "generate", "--rows", rows, "--seed", seed, "--out", path).status == 0
    return path


def start_python(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return Result(process.returncode, out, err.replace(COMPILING, ""))


def python(code, *arguments, **environment):
    result = finish(start_python(code, *arguments, **environment))
    assert result.status == 0, result.out + result.err
    return result


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
