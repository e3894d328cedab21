"""Work out a run's settings from the RUN folder, a file and flags. It does not import torch."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jagrec.data.config import SETTINGS_OF_FORMAT_1
from jagrec.support.errors import InputError
from jagrec.support.settings import read_settings
from jagrec.training.config import TrainConfig
from jagrec.training.presets import MODELS
from jagrec.training.run_folder import RunFolder

# These may differ on resuming. The data may have moved, since its content is compared.
MAY_CHANGE = (
    *("epochs", "patience", "checkpoint_every", "data", "valid", "accents"),
    *("target_auc", "eval_every", "decay_start", "decay_steps", "tensorboard"),
    *("device", "nproc", "sharding", "timeout", "compile", "memory_budget", "offload_dir"),
)
# How a run goes on if its config.yaml is from before these settings.
_RUNS_OF_FORMAT_1 = {**SETTINGS_OF_FORMAT_1, "refit": False}


def resolve_config(
    folder: RunFolder, config_file: Path | None, flags: Mapping[str, Any], resume: bool
) -> TrainConfig:
    continues = resume and folder.holds_a_run()
    config = stored = TrainConfig()
    if continues:
        begun = _RUNS_OF_FORMAT_1 | read_settings(folder.config)
        config = stored = stored.updated(begun, folder.config)
        config = config.updated({"decay_start": None} if flags.get("decay_steps") == 0 else {})
    if config_file is not None:
        written = read_settings(config_file)
        config = config.updated(written, config_file)
        config = config.updated(dict.fromkeys(_displaced(written, flags)))
    config = config.updated(flags)
    if "model" in flags:  # It takes back what a preset or a file has for another.
        others = [name for model, own in MODELS.items() if model != flags["model"] for name in own]
        config = config.updated(dict.fromkeys(others))
    config.check_consistent()
    if config.valid and not config.data:
        raise InputError("there are files to validate on, but none to train on. Name DATA too.")
    for name, value in asdict(config).items():
        before = getattr(stored, name)
        if continues and name not in MAY_CHANGE and value not in (before, None):
            raise InputError(
                f"{folder.path} was started with {name} {before}, and cannot be resumed with "
                f"{value}. Leave that setting out, or start a new run."
            )
    return config


def _displaced(written: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
    """Flags win, so they also take back the settings of a file that they leave without a use."""
    id_map = flags.get("id_map")
    changed = {name for name in flags.keys() & written.keys() if flags[name] != written[name]}
    return [
        *["table_lr"] * bool(changed & {"optimizer", "table_optimizer"}),
        *["split", "valid_fraction"] * ("valid" in flags),
        *["refit"] * bool(flags.keys() & {"valid", "target_auc", "preset"}),
        *["min_count", "unknown_rows"] * (id_map not in (None, "vocabulary")),
        *["ttl"] * (id_map not in (None, "mpzch")),
        *["eviction_interval"] * (id_map not in (None, "mch")),
        *["decay_start"] * ("decay_steps" in flags),
        *["start"] * (flags.get("model") not in (None, "dlrm")),
        *["threshold"] * (flags.get("task") == "regression" or "positive" in flags),
        *["positive"] * (flags.get("task") == "regression" or "threshold" in flags),
    ]
