"""One training step of each collection that is compared: forward, backward and update."""

import functools
import importlib.metadata
import logging
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import jagrec
from jagrec.bench.workloads import LEARNING_RATE, Workload

Step = Callable[[int], None]  # Takes the number of a batch.


@functools.cache
def load_torchrec() -> Any:
    """TorchRec's names under jagrec's, or None if it is not installed."""
    try:
        version = importlib.metadata.version("torchrec")
    except importlib.metadata.PackageNotFoundError:
        return None
    try:
        import torchrec
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
        from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
    except (ImportError, OSError) as error:
        warnings.warn(f"TorchRec is left out, since it does not import: {error}", stacklevel=1)
        return None
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    return SimpleNamespace(
        __version__=version,
        EmbeddingBagCollection=torchrec.EmbeddingBagCollection,
        EmbeddingBagConfig=torchrec.EmbeddingBagConfig,
        FusedEmbeddingBagCollection=FusedEmbeddingBagCollection,
        KeyedJaggedTensor=torchrec.KeyedJaggedTensor,
        RowWiseAdagrad=RowWiseAdagrad,
    )


def build_steps(
    workload: Workload, batches: Sequence[tuple[Tensor, Tensor]], plain: bool
) -> dict[str, Step]:
    """By name: fused, and perhaps plain, torchrec_fused and torchrec_plain."""
    libraries = {"": jagrec} | ({"torchrec_": peer} if (peer := load_torchrec()) else {})
    steps, plain_weights = {}, None
    for prefix, library in libraries.items():
        # FBGEMM takes only multiples of 4, so TorchRec's users have to round up.
        tables = _tables(library, workload, multiple=1 if library is jagrec else 4)
        optimizer = torch.optim.SGD if workload.optimizer == "sgd" else library.RowWiseAdagrad
        inputs = _inputs(library, workload, batches)
        fused = library.FusedEmbeddingBagCollection(
            tables, optimizer, {"lr": LEARNING_RATE}, device=torch.device("cpu")
        )
        steps[f"{prefix}fused"] = _step(fused, None, inputs)
        if plain:
            # The two plain collections train one copy of the weights, to halve the memory.
            device = torch.device("cpu" if plain_weights is None else "meta")
            module = library.EmbeddingBagCollection(_tables(library, workload, 1), device=device)
            if plain_weights is not None:
                module.load_state_dict(plain_weights, assign=True)
            plain_weights = module.state_dict()
            dense_optimizer = optimizer(module.parameters(), lr=LEARNING_RATE)
            steps[f"{prefix}plain"] = _step(module, dense_optimizer, inputs)
    return steps


def _tables(library: Any, workload: Workload, multiple: int) -> list[Any]:
    return [
        library.EmbeddingBagConfig(rows, dim + -dim % multiple, name, feature_names=[name])
        for name, rows, dim in workload.tables
    ]


def _inputs(
    library: Any, workload: Workload, batches: Sequence[tuple[Tensor, Tensor]]
) -> list[Any]:
    # Batches are reused, so whatever TorchRec caches in them is computed outside of the timing.
    build = library.KeyedJaggedTensor.from_lengths_sync
    return [build(workload.keys, ids, lengths) for ids, lengths in batches]


def _step(module: Any, optimizer: torch.optim.Optimizer | None, inputs: Sequence[Any]) -> Step:
    with torch.no_grad():
        gradient = torch.randn(module(inputs[0]).values().shape) / 1000

    def step(batch: int) -> None:
        module(inputs[batch]).values().backward(gradient)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step
