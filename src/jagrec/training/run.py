"""A finished run, as `jagrec.train` and `Trainer.fit` return it."""

import contextlib
import functools
import html
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jagrec.comm.communicator import Communicator
from jagrec.models.features import Factory
from jagrec.serving.delta_export import export_delta
from jagrec.serving.export import RECALL, export
from jagrec.serving.predictor import Predictor
from jagrec.support.errors import InputError


@dataclass(eq=False)
class Run:
    """A finished run."""

    path: Path
    """The RUN folder. If none was named, it is temporary, and goes with this object."""
    metrics: dict[str, Any] = field(repr=False)
    """What metrics.json holds, such as `metrics["auc"]`."""
    summary: dict[str, str]
    """The rows of the closing table."""
    factory: Factory | str | None = field(default=None, repr=False)
    """The factory of the model, if that is the user's own."""

    @functools.cached_property
    def predictor(self) -> Predictor:
        """The kept model, ready to score rows or to recommend."""
        return Predictor.load(self.path, model=self.factory)

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        format: str = "safetensors",
        index: bool | float = False,
        since: "Run | str | os.PathLike[str] | None" = None,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Do what `jagrec export` does, and return what it prints with `--json`.

        Args:
            dtype: Of the tables: fp32, fp16, bf16, int8, int4 or int2. By default, as they are.
            format: safetensors, which `Predictor` loads; pt2, torchscript, onnx or parquet.
            index: For retrieval: whether to add a FAISS index; or the recall that it should have.
            since: An earlier run or MODEL. Then `out` is a delta, for `Predictor.update`.
        """
        recall = RECALL if index is True else index or None
        if since is not None and format != "safetensors":
            raise InputError("a delta is for a MODEL, so `since` takes no format.")
        if since is not None:
            base = since.path if isinstance(since, Run) else Path(since)
            return export_delta(self.path, base, Path(out), dtype, overwrite, self.factory, recall)
        return export(self.path, Path(out), dtype, format, (), overwrite, self.factory, recall)

    def _repr_html_(self) -> str:
        rows = (map(html.escape, row) for row in self.summary.items())
        cells = "".join("<tr><th>{}</th><td>{}</td></tr>".format(*row) for row in rows)
        return f"<table>{cells}</table>"


def run_in(
    out: str | os.PathLike[str] | None,
    train: Callable[[Path], Run],
    comm: Communicator,
    resume: bool,
) -> Run:
    """Call `train` on `out`, or on a temporary folder that lasts as long as any rank's result."""
    if out is not None:
        return train(Path(os.path.expanduser(out)).absolute())
    if resume:
        raise InputError("resume=True needs `out`, the folder of the run to continue.")
    made = tempfile.mkdtemp(prefix="jagrec-run-") if comm.rank == 0 else None
    folder = Path(comm.all_gather_object(made)[0])
    hold = folder / "holds" / str(comm.rank)  # Rank 0 may be done with its result first.
    try:
        hold.mkdir(parents=True)
        run = train(folder / "run")
    except BaseException:
        if made:
            shutil.rmtree(made, ignore_errors=True)
        raise
    weakref.finalize(run, _release, hold, os.getpid())
    return run


def _release(hold: Path, owner: int) -> None:
    """Remove the temporary folder, if no other rank holds it."""
    if os.getpid() == owner:  # And not a forked child, such as a DataLoader's worker.
        with contextlib.suppress(OSError):
            hold.rmdir()
            hold.parent.rmdir()
            shutil.rmtree(hold.parents[1], ignore_errors=True)
