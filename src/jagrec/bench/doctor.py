"""`jagrec doctor`: what is installed, and whether sharded training gives the right answer here."""

import importlib.metadata
import platform
import time
from collections.abc import Mapping
from typing import Any

import torch

import jagrec
from jagrec.comm.communicator import Communicator
from jagrec.comm.devices import device_for
from jagrec.launch import job
from jagrec.machine.numa import read_host
from jagrec.machine.system import cpu_features, processor_name
from jagrec.machine.tuning import active_tuning, describe_tuning

_STEPS, _SAMPLES, _TOLERANCE, _TIMEOUT_SECONDS = 5, 16, 1e-4, 120


def examine(device_name: str) -> dict[str, Any]:
    packages = ("torch", "numba", "numpy", "pyarrow")
    with job.connected(device_name, _TIMEOUT_SECONDS) as comm:
        started = time.perf_counter()
        backend, difference = _train_both_ways(comm, device_for(device_name))
        difference = float(comm.all_gather_floats("comparing results", [difference]).max())
        return {
            "versions": {
                "jagrec": jagrec.__version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in packages},
            },
            "processor": processor_name(),
            "cpu_features": list(cpu_features()),
            "numa_nodes": len(read_host().nodes),
            "tuning": comm.all_gather_object(active_tuning()),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
            "kernel_backend": backend,
            "ranks": comm.size,
            "distributed_backend": torch.distributed.get_backend() if comm.size > 1 else None,
            "largest_difference": difference,
            "seconds": time.perf_counter() - started,
            "ok": difference < _TOLERANCE,
        }


def describe(findings: Mapping[str, Any]) -> dict[str, str]:
    over = f" over {findings['distributed_backend']}" if findings["ranks"] > 1 else ""
    return {
        "Versions": ", ".join(f"{name} {number}" for name, number in findings["versions"].items()),
        "Processor": findings["processor"],
        "CPU features": ", ".join(findings["cpu_features"]) or "unknown",
        "GPUs": ", ".join(findings["gpus"]) or "none",
        "NUMA nodes": str(findings["numa_nodes"]),
        "Kernels": findings["kernel_backend"],
        **describe_tuning(findings["tuning"]),
        "Ranks": f"{findings['ranks']}{over}",
        "Training check": (
            f"{'ok' if findings['ok'] else 'FAILED'}: after {_STEPS} steps under all seven "
            f"strategies, weights are within {findings['largest_difference']:.0e} of PyTorch's"
        ),
    }


def _train_both_ways(comm: Communicator, device: torch.device) -> tuple[str, float]:
    """Train a sharded and a plain DLRM. Return the back end, and their largest difference."""
    kinds = [kind.value for kind in jagrec.ShardingType]

    def build() -> jagrec.DLRMTrain:
        torch.manual_seed(0)
        tables = jagrec.EmbeddingBagCollection(
            [jagrec.EmbeddingBagConfig(100, 16, k) for k in kinds]
        )
        jagrec.apply_optimizer_in_backward(jagrec.RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
        return jagrec.DLRMTrain(jagrec.DLRM(tables, 4, [16], [16, 1]))

    def dense_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
        return torch.optim.SGD(dense.values(), lr=0.1)

    shape: dict[str, Any] = {"num_dense": 4, "num_batches": _STEPS}
    data = [
        list(jagrec.RandomRecDataset(kinds, _SAMPLES, 100, manual_seed=rank, **shape))
        for rank in range(comm.size)
    ]
    path = "model.sparse_arch.embedding_bag_collection"
    plan = jagrec.ShardingPlan({path: {kind: kind for kind in kinds}})
    plain, sharded = build(), jagrec.DistributedModelParallel(build(), device=device, plan=plan)
    pipeline = jagrec.TrainPipelineSparseDist(sharded, dense_optimizer(sharded), device)
    optimizer, mine = dense_optimizer(plain), iter(data[comm.rank])
    for batches in zip(*data, strict=True):
        pipeline.progress(mine)
        optimizer.zero_grad()
        torch.stack([plain(batch)[0] for batch in batches]).mean().backward()
        optimizer.step()
    found, expected = jagrec.full_state_dict(sharded), plain.state_dict()
    gaps = torch.stack([(found[key].cpu() - expected[key]).abs().max() for key in expected])
    tables: Any = sharded.get_submodule(path)
    return tables.kernel_backend(), float(gaps.max())
