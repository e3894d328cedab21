"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from jagrec.cli import process
from jagrec.launch import launcher, slurm
from jagrec.support.errors import InputError, RankError, is_relayed
from jagrec.support.files import write_utf8_to_pipes
from jagrec.support.version import __version__

# Each command's module. It has a function of that name, or the `app` of a group of commands.
_COMMANDS = {
    **{name: name for name in ("train", "evaluate", "predict", "recommend")},
    "similar": "recommend",
    **{name: name for name in ("export", "serve", "plan", "doctor", "data", "bench")},
}
_WITH_GROUPED_HELP = "train", "evaluate", "predict", "recommend", "serve"


def _app(names: Iterable[str]) -> typer.Typer:
    from jagrec.cli.flags import GroupedHelp

    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in names:
        module = importlib.import_module(f"jagrec.cli.{_COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            kind = GroupedHelp if name in _WITH_GROUPED_HELP else None
            app.command(cls=kind)(getattr(module, name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jagrec {__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and use recommender models with huge embedding tables."""
    if context.invoked_subcommand in ("train", "doctor", "bench"):  # The others have no ranks.
        slurm.adopt_step()
    if not launcher.is_first_rank():
        warnings.simplefilter("ignore")


def main() -> None:
    write_utf8_to_pipes()
    # Under our own launcher, rank 0 reports the errors that every rank raises.
    is_quiet = launcher.is_ours() and not launcher.is_first_rank()
    with warnings.catch_warnings(), _showing_notes():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            with process.importing(arrow=False):
                app = _app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)
            app(prog_name="jagrec")
        except (InputError, OSError, MemoryError) as error:
            if not is_quiet or not (isinstance(error, InputError) or is_relayed(error)):
                _complain(_describe(error))
            sys.exit(2)
        except RankError as error:
            _complain(str(error))
            os._exit(1)  # Closing the process groups could wait for the rank that failed.


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    """Print what the library logs, such as that it is compiling."""
    logger, handler = logging.getLogger("jagrec"), _ToStandardError()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if launcher.is_first_rank():  # A progress bar replaces sys.stderr while it shows.
            print(record.getMessage(), file=sys.stderr)


def _complain(message: str) -> None:
    sys.stderr.write(f"error: {message}\n")  # In one piece, since ranks share the stream.
    sys.stderr.flush()


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or "out of memory."
