"""The published recipes that `--preset` names. Each sets every setting that another one does."""

from typing import Any

from jagrec.models.config import settings_of_other_models

_UNSET = ("table_lr", "multi_hot", "warmup_steps", "decay_start", "decay_steps")
_COMMON = {"model": "dlrm", "start": "random", "epochs": 1, "patience": 0}
_COMMON |= dict.fromkeys([*_UNSET, *settings_of_other_models(None)])
_SGD = {"optimizer": "sgd", "table_optimizer": "sgd"}
_MLPERF = {
    "embedding_dim": 128,
    "bottom_layers": [512, 256],
    "top_layers": [1024, 1024, 512, 256],
    "batch_size": 2048,
}

PRESETS: dict[str, dict[str, Any]] = {
    "kaggle": {
        **_COMMON,
        **_SGD,
        "embedding_dim": 16,
        "bottom_layers": [512, 256, 64],
        "top_layers": [512, 256],
        "batch_size": 128,
        "lr": 0.1,
    },
    "mlperf-v1": {**_COMMON, **_SGD, **_MLPERF, "lr": 1.0},
    "mlperf-dcnv2": {
        **_COMMON,
        **_MLPERF,
        "model": "dlrm_dcn",
        "cross_layers": 3,
        "cross_rank": 512,
        "multi_hot": "mlperf",
        "optimizer": "adagrad",
        "table_optimizer": "adagrad",
        "lr": 0.005,
    },
}
# For vocabularies, unless --table-rows says otherwise.
MOST_TABLE_ROWS = {"mlperf-v1": 40_000_000, "mlperf-dcnv2": 40_000_000}
# As shares of a run's steps, so that the schedule suits data of any size.
WARMUP_SHARE, DECAY_SHARE = 0.04, 0.35
