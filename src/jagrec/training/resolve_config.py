"""Combine a run's settings from the RUN folder, a YAML file and flags. It does not import torch."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jagrec.data.config import SETTINGS_OF_FORMAT_1, ReadOptions
from jagrec.models.config import DEFAULT_MODEL, is_users_own, settings_of_other_models
from jagrec.support.errors import InputError
from jagrec.support.settings import describe, flag, read_settings
from jagrec.training.config import TrainConfig
from jagrec.training.run_folder import RunFolder

# These may differ on resuming. The data may have moved, since its content is compared.
MAY_CHANGE = (
    *("epochs", "patience", "checkpoint_every", "data", "valid", "from_frames", "accents"),
    *("target_auc", "eval_every", "decay_start", "decay_steps", "tensorboard"),
    *("device", "nproc", "sharding", "timeout", "compile", "memory_budget", "offload_dir"),
    *("margin", "force"),
)
# An update does not take these over from its run, since they were for that run's data or machine.
_OF_ONE_RUN = (
    *("data", "valid", "valid_fraction", "split", "refit", "join", "header", "from_frames"),
    *("epochs", "patience", "eval_every", "target_auc", "preset", "from_run", "force", "nproc"),
    *("warmup_steps", "decay_start", "decay_steps", "margin"),
)
# It may also change these. The others are what the weights were made for.
_FREE_IN_AN_UPDATE = {
    *(name for name in (*_OF_ONE_RUN, *MAY_CHANGE, *describe(ReadOptions)) if name != "preset"),
    *("seed", "batch_size", "lr", "table_lr", "precision", "skip_bad_rows", "negatives", "seen"),
    *("min_count", "max_idle"),
}
# How a run goes on if its config.yaml is from before these settings.
_RUNS_OF_FORMAT_1 = {**SETTINGS_OF_FORMAT_1, "refit": False}


def resolve_config(
    folder: RunFolder,
    config_file: Path | None,
    flags: Mapping[str, Any],
    resume: bool,
    origin: str | None = None,
) -> TrainConfig:
    """Return the config in which flags override the file, and the file overrides a resumed run.

    Args:
        origin: What errors call the source of `flags`, if that is not the command line.
    """
    is_continued = resume and folder.holds_a_run()
    config = stored = TrainConfig()
    if is_continued:
        begun = _RUNS_OF_FORMAT_1 | read_settings(folder.config)
        config = stored = stored.updated(begun, folder.config)
    written = {} if config_file is None else read_settings(config_file)
    given = config.updated(written, config_file).updated(flags, origin)
    if given.from_run and not is_continued:
        config = stored = _inherited(Path(given.from_run), folder)
    flags = {name: getattr(given, name) for name in flags}  # In their own types.
    if flags.get("decay_steps") == 0:
        config = config.updated({"decay_start": None})
    if config_file is not None:
        config = config.updated(written, config_file)
        config = config.updated(dict.fromkeys(_overruled(written, flags)))
    config = config.updated(flags)
    if "model" in flags:
        inherited = set(settings_of_other_models(flags["model"])) - flags.keys()
        config = config.updated(dict.fromkeys(inherited))
    if config.from_run and not is_continued:
        config = _as_an_update(stored, config)
    config.check_consistent()
    if config.valid and not config.data:
        raise InputError("there are files to validate on, but none to train on. Name DATA too.")
    if is_continued:
        _check_unchanged(folder, stored, config)
    if is_users_own(stored.model) and "model" not in (*flags, *written):
        raise InputError(
            f"{folder.path if is_continued else config.from_run} trains your own model, and jagrec "
            f"imports no code that only a folder names. Name it too: --model {stored.model}, or in "
            "Python model=."
        )
    return config


def _inherited(path: Path, out: RunFolder) -> TrainConfig:
    run = RunFolder(path)
    if out.path.resolve().is_relative_to(path.resolve()):
        raise InputError(f"an update leaves {path} as it is. Give --out another folder.")
    if not run.holds_a_run():
        cause = "it is no RUN folder. A MODEL will not do, as it has no optimizer"
        raise InputError(f"--from {path}: {cause if path.exists() else 'it does not exist'}.")
    if not run.model.exists():
        raise InputError(f"--from {path}: that run has not finished, or its update was refused.")
    own = path / run.config.name  # And not that of a run which was to replace it.
    settings = _RUNS_OF_FORMAT_1 | read_settings(own)
    kept = {name: value for name, value in settings.items() if name not in _OF_ONE_RUN}
    if Path(str(kept.get("sharding"))).is_absolute():
        del kept["sharding"]  # A plan is for one number of ranks.
    return TrainConfig().updated(kept, own)


def _as_an_update(stored: TrainConfig, config: TrainConfig) -> TrainConfig:
    free = _FREE_IN_AN_UPDATE | ({"table_rows"} if stored.id_map in (None, "vocabulary") else set())
    fixed = {name: value for name, value in asdict(stored).items() if name not in free}
    for name, before in fixed.items():
        value = getattr(config, name)
        if value not in (before, None, []) and str(value).casefold() != str(before).casefold():
            raise InputError(
                f"{config.from_run} was trained with {name} {before}, and an update cannot change "
                f"that. Leave out {flag(name)}, or start a new run."
            )
    return config.updated(fixed)


def _check_unchanged(folder: RunFolder, stored: TrainConfig, config: TrainConfig) -> None:
    for name, value in asdict(config).items():
        before = getattr(stored, name)
        if name not in MAY_CHANGE and value not in (before, None):
            raise InputError(
                f"{folder.path} was started with {name} {before}, and cannot be resumed with "
                f"{value}. Leave that setting out, or start a new run."
            )


def _overruled(written: Mapping[str, Any], flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield the settings of a file that were chosen for something that the flags have changed."""
    changed = {name for name in flags.keys() & written.keys() if flags[name] != written[name]}
    id_map, is_regression = flags.get("id_map"), flags.get("task") == "regression"
    if changed & {"optimizer", "table_optimizer"}:
        yield "table_lr"
    if "valid" in flags:
        yield from ("split", "valid_fraction")
    if flags.keys() & {"valid", "target_auc", "preset"}:
        yield "refit"
    if id_map not in (None, "vocabulary"):
        yield from ("min_count", "unknown_rows")
    if id_map not in (None, "mpzch"):
        yield "ttl"
    if id_map not in (None, "mch"):
        yield "eviction_interval"
    if "decay_steps" in flags:
        yield "decay_start"
    if flags.get("model") not in (None, "dlrm"):
        yield "start"
    if "model" in changed and DEFAULT_MODEL in (flags["model"], written["model"]):
        yield from ("bottom_layers", "top_layers", "start")
    if is_regression or "positive" in flags:
        yield "threshold"
    if is_regression or "threshold" in flags:
        yield "positive"
