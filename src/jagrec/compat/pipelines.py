"""TorchRec's pipelines, each of which is a choice of the options of ours."""

import abc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn

from jagrec.distributed import pipelines
from jagrec.distributed.replicated_groups import DMPCollection
from jagrec.modules.collection import Device

In = TypeVar("In")
Out = TypeVar("Out")

# These choose how TorchRec traces a model, and when and on which stream it copies and frees.
_NO_EFFECT = {
    *("apply_jit", "pipeline_postproc", "context_type", "strict", "emb_lookup_stream"),
    *("enqueue_batch_after_forward", "enable_inplace_copy_batch", "async_inplace_copy"),
    *("free_features_storage_early", "clear_data_dist_inputs", "embedding_lookup_after_data_dist"),
    "enable_embedding_lookup_prefetch",
}
# The inner steps of TorchRec's pipelines. Ours would never call a subclass's version of one.
_HOOKS = {
    *("fill_pipeline", "enqueue_batch", "dequeue_batch", "copy_batch_to_gpu", "_copy_batch_to_gpu"),
    *("inplace_copy_batch_to_gpu", "start_sparse_data_dist", "wait_sparse_data_dist", "_connect"),
    *("start_embedding_lookup", "embedding_backward", "extract_model_input_from_batch"),
    *("_next_batch", "_wait_for_batch", "_optimizer_step", "sync_embeddings"),
    *("_mlp_forward", "_mlp_optimizer_step", "_run_stage"),
}
_SYNC = "dmp_collection_sync_interval_batches"
_MEMORY = "enable_inplace_copy_batch free_features_storage_early clear_data_dist_inputs"


class TrainPipeline(abc.ABC, Generic[In, Out]):
    @abc.abstractmethod
    def progress(self, dataloader_iter: Iterator[In]) -> Out: ...

    def reset(self) -> None:
        """A pipeline that keeps no batches has nothing to drop."""


def _refuse_hooks(pipeline: object) -> None:
    if own := sorted(_HOOKS.intersection(dir(pipeline))):
        raise TypeError(
            f"{type(pipeline).__name__} overrides {own[0]}, which jagrec's pipeline does not have. "
            "Change batches in the iterator, and the step in custom_model_fwd or the optimizer."
        )


class TrainPipelineContext:
    """The default `context_type`. Here what was sent ahead travels with its batch."""


class TrainPipelineBase(pipelines.TrainPipelineBase, TrainPipeline[In, Out]):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: Device,
        custom_model_fwd: pipelines.Forward | None = None,
        enable_inplace_copy_batch: bool = False,
    ) -> None:
        _refuse_hooks(self)
        super().__init__(model, optimizer, device, custom_model_fwd, chain_iterators=True)


class TrainPipelineSparseDist(pipelines.TrainPipelineSparseDist, TrainPipeline[In, Out]):
    # A subclass's further arguments in their order, and what it sets unless they do.
    _arguments: ClassVar[str] = (
        f"execute_all_batches apply_jit context_type pipeline_postproc custom_model_fwd {_SYNC} "
        f"enqueue_batch_after_forward {_MEMORY} async_inplace_copy"
    )
    _options: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: Device,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        _refuse_hooks(self)
        names = self._arguments.split()
        if args[len(names) :] or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"{type(self).__name__} takes each of {', '.join(names)} once.")
        given = self._options | dict(zip(names, args, strict=False)) | kwargs
        options = {name: value for name, value in given.items() if name not in _NO_EFFECT}
        self._sync_interval = options.pop(_SYNC, 1)
        if "start_batch" in options:  # That pipeline runs all batches, whatever it is told.
            options |= {"semi_sync_from": options.pop("start_batch"), "execute_all_batches": True}
        super().__init__(model, optimizer, device, chain_iterators=True, **options)

    @property
    def batches(self) -> deque[In]:
        """A copy of the queue of batches that were read ahead."""
        found: deque[In] = deque()
        for queue in self._queues.values():
            found.extend(b for f in queue.routed if f.exception() is None for b in f.result())
            found.extend(batch for future in queue.loaded for batch in future.result().found)
        return found

    def detach(self) -> nn.Module:
        """The model is never rewritten, so it can always be called."""
        return self._model

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        if model is not None and model is not self._model:
            raise ValueError("a pipeline keeps its model. Make a new pipeline for another one.")

    def _step(self, batch: Any, following: Any) -> Any:
        output = super()._step(batch, following)
        is_due = self._sync_interval and self.batches_run % self._sync_interval == 0
        if is_due and isinstance(self._model, DMPCollection) and self._trains():
            self._model.sync()
        return output


class PrefetchTrainPipelineSparseDist(TrainPipelineSparseDist[In, Out]):
    _arguments = (
        f"execute_all_batches apply_jit pipeline_postproc custom_model_fwd {_MEMORY} "
        "async_inplace_copy"
    )


class TrainPipelineSparseDistLite(TrainPipelineSparseDist[In, Out]):
    _arguments = (
        f"apply_jit context_type pipeline_postproc custom_model_fwd {_MEMORY} async_inplace_copy"
    )


class TrainPipelineSparseDistCompAutograd(TrainPipelineSparseDist[In, Out]):
    _arguments = (
        "execute_all_batches apply_jit context_type pipeline_postproc custom_model_fwd "
        "free_features_storage_early clear_data_dist_inputs"
    )


class TrainPipelineFusedSparseDist(TrainPipelineSparseDist[In, Out]):
    _arguments = (
        "execute_all_batches apply_jit pipeline_postproc custom_model_fwd strict emb_lookup_stream "
        "embedding_lookup_after_data_dist enable_inplace_copy_batch enqueue_batch_after_forward "
        "free_features_storage_early clear_data_dist_inputs"
    )


class TrainPipelineSemiSync(TrainPipelineSparseDist[In, Out]):
    _arguments = (
        "execute_all_batches apply_jit start_batch stash_gradients pipeline_postproc "
        f"custom_model_fwd strict {_SYNC} {_MEMORY}"
    )
    _options: ClassVar = {"start_batch": 900}


class EvalPipelineSparseDist(TrainPipelineSparseDist[In, Out]):
    _arguments = f"apply_jit pipeline_postproc {_MEMORY}"
    _options: ClassVar = {"evaluate": True}


class EvalPipelineFusedSparseDist(TrainPipelineFusedSparseDist[In, Out]):
    _options: ClassVar = {"evaluate": True}


@dataclass
class TorchCompileConfig:
    fullgraph: bool = False
    dynamic: bool | None = None
    backend: str = "inductor"
    compile_on_iter: int = 3


class TrainPipelinePT2(TrainPipelineBase[In, Out]):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: Device,
        compile_configs: TorchCompileConfig | None = None,
        pre_compile_fn: Callable[[nn.Module], None] | None = None,
        post_compile_fn: Callable[[nn.Module], None] | None = None,
        input_transformer: Callable[[In], In] | None = None,
    ) -> None:
        config = compile_configs or TorchCompileConfig()

        def forward(batch: In) -> Any:
            if self.batches_run == config.compile_on_iter:
                if pre_compile_fn:
                    pre_compile_fn(model)
                model.compile(
                    fullgraph=config.fullgraph, dynamic=config.dynamic, backend=config.backend
                )
                if post_compile_fn:
                    post_compile_fn(model)
            return model(input_transformer(batch) if input_transformer else batch)

        super().__init__(model, optimizer, device, forward)


@dataclass
class GradientAccumulationConfig:
    is_enabled: bool = False
    num_steps: int = 1
    num_warmup_steps: int = 1
    """Dense gradients are averaged in every pass here, so any number works."""

    def __post_init__(self) -> None:
        for name in "num_steps", "num_warmup_steps":
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}. Use a number from 1 up.")
        self.is_enabled |= self.num_steps > 1


class GradientAccumulationWrapper(Generic[In, Out]):
    def __init__(
        self,
        pipeline: Any,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        config: GradientAccumulationConfig,
    ) -> None:
        if not isinstance(pipeline, pipelines.TrainPipelineBase):
            raise TypeError(f"a {type(pipeline).__name__} is none of jagrec's pipelines.")
        self._pipeline = pipeline
        if config.is_enabled:
            vars(pipeline).update(_optimizer=optimizer, accumulation_steps=config.num_steps)
            # TorchRec's count goes on across a short window.
            vars(pipeline)["_is_step_due"] = lambda: self.current_step % config.num_steps == 0
            self.set_step(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pipeline"), name)

    @property
    def current_step(self) -> int:
        return self._pipeline.batches_trained

    def set_step(self, step: int) -> None:
        self._pipeline.batches_trained = step

    def reset(self) -> None:
        self._pipeline.reset()

    def progress(self, dataloader_iter: Iterator[In], is_last_batch: bool | None = None) -> Out:
        output = self._pipeline.progress(dataloader_iter)
        if is_last_batch:
            self._pipeline.flush()
        return output


@dataclass
class PipelineStage:
    name: str
    runnable: Callable[[Any], Any]
    stream: Any
    """Only its device counts. All stages run on the loader's stream."""
    fill_callback: Callable[[], None] | None = None
    data_exhausted_callback: Callable[[], None] | None = None


class StagedTrainPipeline(pipelines.TrainPipelineBase, TrainPipeline[In, Out | None]):
    """Returns each batch after its stages, for the caller's own step, and None at the end."""

    def __init__(
        self,
        pipeline_stages: Sequence[PipelineStage],
        debug_mode: bool = False,
        compute_stream: Any = None,
        on_flush_end: Callable[[], None] | None = None,
    ) -> None:
        _refuse_hooks(self)
        streams = [compute_stream, *(stage.stream for stage in pipeline_stages)]
        device = next(filter(None, (getattr(s, "device", None) for s in streams)), "cpu")
        super().__init__(
            nn.Identity(),
            None,
            device,
            lambda batch: (None, batch),
            evaluate=True,
            stages=map(self._runnable, pipeline_stages),
        )
        self._pipeline_stages, self.on_flush_end = list(pipeline_stages), on_flush_end
        self._iterator: Iterator[In] = iter(())
        self._is_flushing = self._is_exhausted = False
        self._unfilled = set(map(id, pipeline_stages))

    @property
    def num_stages(self) -> int:
        return len(self._stages)

    def __next__(self) -> In:
        """The one source of the pipeline underneath. It ends for a flush, and goes on after it."""
        if not self._is_flushing and not self._is_exhausted:
            batch = next(self._iterator, None)
            if batch is not None:
                return batch
            self._is_exhausted = True
        for stage in self._pipeline_stages:
            if stage.data_exhausted_callback:
                stage.data_exhausted_callback()
        raise StopIteration

    def set_flush(self, flush: bool) -> None:
        """Read no more until the batches under way have been returned. Then call on_flush_end."""
        self._is_flushing = flush

    def flush_end(self) -> None:
        self._is_flushing, self._unfilled = False, set(map(id, self._pipeline_stages))
        if self.on_flush_end:
            self.on_flush_end()

    def progress(self, dataloader_iter: Iterator[In]) -> Out | None:
        if dataloader_iter is not self._iterator:
            self._iterator, self._is_exhausted = dataloader_iter, False
        while True:
            try:
                return super().progress(self)  # type: ignore[arg-type]
            except StopIteration:
                if self._is_flushing:
                    self.flush_end()
                elif self._is_exhausted:
                    return None

    def _runnable(self, stage: PipelineStage) -> Callable[[Any], Any]:
        def run(batch: Any) -> Any:
            batch = stage.runnable(batch)
            if id(stage) in self._unfilled and stage.fill_callback:
                self._unfilled.remove(id(stage))
                stage.fill_callback()
            return batch

        return run

    def _move(self, batch: Any) -> Any:
        return batch  # One of the stages does that.


class SparseDataDistUtil(Generic[In]):
    """Its stages pass a batch on as it is, and the model sends the ids when it looks them up."""

    def __init__(
        self,
        model: nn.Module,
        data_dist_stream: Any,
        apply_jit: bool = False,
        prefetch_stream: Any = None,
        pipeline_postproc: bool = False,
        embedding_lookup_stream: Any = None,
    ) -> None:
        self.model, self.data_dist_stream = model, data_dist_stream
        self.prefetch_stream, self.embedding_lookup_stream = (
            prefetch_stream,
            embedding_lookup_stream,
        )

    def detach(self) -> nn.Module:
        return self.model

    def start_sparse_data_dist(self, batch: In) -> In:
        return batch

    def wait_sparse_data_dist(self) -> None:
        """Nothing is under way."""

    prefetch = start_embedding_lookup = start_sparse_data_dist
    wait_sdd_fill_callback = data_exhausted_callback = load_prefetch = wait_sparse_data_dist

    def start_sparse_data_dist_stage(
        self, name: str = "start_sparse_data_dist", runnable: Callable[[In], In] | None = None
    ) -> PipelineStage:
        return PipelineStage(name, runnable or self.start_sparse_data_dist, self.data_dist_stream)

    def start_embedding_lookup_stage(
        self, name: str = "start_embedding_lookup", runnable: Callable[[In], In] | None = None
    ) -> PipelineStage:
        stream = self.embedding_lookup_stream
        return PipelineStage(name, runnable or self.start_embedding_lookup, stream)


def to_device(batch: Any, device: Device, non_blocking: bool, data_copy_stream: Any = None) -> Any:
    return batch.to(device=device, non_blocking=non_blocking)
