"""The model that a run validates and keeps: a running average of the one in training."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from jagrec.modules.sparse_parts import sparse_parts_of
from jagrec.training.batch_norm import tracking_batch_norms

_AVERAGED_STEPS = 50
_averager = functools.lru_cache(1)(get_ema_multi_avg_fn)  # Making one takes as long as using it.


class AveragedModel:
    """A copy of a model that shares its tables, and averages its dense parameters.

    That takes out the noise of the last steps.

    Attributes:
        module: The copy, in eval mode. The tables are so only within `evaluating`.
        dense_part: The same tensors without the tables, for checkpoints.
        live: The parameters that are averaged, in the model that is training.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._collections = model, list(sparse_parts_of(model).values())
        self.module = copy.deepcopy(model, {id(part): part for part in self._collections})
        shared = {id(t): t for t in (*self.module.parameters(), *self.module.buffers())}
        left_out = {id(part): nn.Module() for part in self._collections}
        self.dense_part = copy.deepcopy(self.module, shared | left_out)
        averages = {n: p for n, p in self.dense_part.named_parameters() if p.requires_grad}
        self._averages: list[Tensor] = list(averages.values())
        self.live: list[Tensor] = [model.get_parameter(name) for name in averages]
        self._batch_norms = tracking_batch_norms(self.module)
        self.module.eval()
        self._set_tables_mode(training=True)

    def update(self, step: int) -> None:
        """Take in the weights after this step."""
        # Early on the window is shorter, so that the initial weights fade out quickly.
        share = 1 / min(1 + step / 10, _AVERAGED_STEPS)
        if self.live:
            _averager(1 - share)(self._averages, self.live, step)

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for live, average in zip(self.live, self._averages, strict=True):
            live.copy_(average)

    @torch.no_grad()
    def copy_from_model(self) -> None:
        for name, tensor in self.dense_part.named_parameters():
            tensor.copy_(self._model.get_parameter(name))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the shared tables in eval mode, so that id maps learn nothing."""
        self._set_tables_mode(training=False)
        try:
            with torch.no_grad():
                yield
        finally:
            self._set_tables_mode(training=True)

    def check_both(self, check: Callable[[nn.Module], None]) -> None:
        """Call `check` on the model in training and on its copy, each in eval mode."""
        modes = {module: module.training for module in self._model.modules()}
        try:
            with self.evaluating():
                check(self._model.eval())
                check(self.module)
        finally:
            for module, mode in modes.items():
                module.training = mode

    def update_buffers(self, run_on_training_samples: Callable[[nn.Module], None]) -> None:
        """Copy the model's buffers, and measure batch norm's statistics anew.

        Those from training belong to other weights than the averaged ones, and include dropout's
        variance, which evaluation lacks.
        """
        with self.evaluating():
            for name, buffer in self.dense_part.named_buffers():
                buffer.copy_(self._model.get_buffer(name))
            for layer in self._batch_norms:
                layer.reset_running_stats()
                layer.momentum, layer.training = None, True  # None gives a plain mean.
            if self._batch_norms:
                run_on_training_samples(self.module)
            self.module.eval()

    def _set_tables_mode(self, training: bool) -> None:
        for collection in self._collections:
            collection.train(training)
