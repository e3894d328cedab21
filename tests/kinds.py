"""Every kind of collection behind one constructor, for tests that all of them must pass."""

import importlib.util

import pytest
import torch

import jagrec
from tests import pretend

# The Triton kernels run on a GPU if there is one, and else in Triton's interpreter.
TRITON = ["triton"] if importlib.util.find_spec("triton") else []
if pretend.IS_ON:
    pretend.install()
HAS_GPU = torch.cuda.is_available()
TRITON_DEVICE = torch.device("pretend:1" if pretend.IS_ON else "cuda:0" if HAS_GPU else "cpu")
POOLED = ["plain", "numba", "reference", *TRITON]
SEQUENCE = [f"{kind}-sequence" for kind in POOLED]
FLOATS = [jagrec.DataType.FP32, jagrec.DataType.FP16, jagrec.DataType.BF16]
FUSED = ["numba", "reference"]


def parametrize(kinds):
    """Over `kind`. Triton's interpreter is slow, so those cases are extended ones."""
    marks = {kind: [pytest.mark.extended] if "triton" in kind else [] for kind in kinds}
    return pytest.mark.parametrize("kind", [pytest.param(k, marks=marks[k]) for k in kinds])


def sample_of(cases, *quick):
    """The cases as parameters, all but these marked as slow."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def table(kind, rows, dim, name, features=None, **options):
    config = jagrec.EmbeddingConfig if "sequence" in kind else jagrec.EmbeddingBagConfig
    return config(rows, dim, name, feature_names=features or [], **options)


def build(kind, configs, optimizer_type=torch.optim.SGD, options=None, **arguments):
    """A plain collection is given the optimizer in backward, so that all kinds train alike."""
    backend, _, sequence = kind.partition("-")
    options = {"lr": 0.1} if options is None else options
    if backend == "plain":
        plain = jagrec.EmbeddingCollection if sequence else jagrec.EmbeddingBagCollection
        module = plain(configs, **arguments)
        jagrec.apply_optimizer_in_backward(optimizer_type, module.parameters(), options)
        return module
    fused = jagrec.FusedEmbeddingCollection if sequence else jagrec.FusedEmbeddingBagCollection
    if backend != "triton":
        return fused(configs, optimizer_type, options, backend=backend, **arguments)
    arguments = {"backend": backend, "device": TRITON_DEVICE, **arguments}
    return facing_the_cpu(fused(configs, optimizer_type, options, **arguments))


def facing_the_cpu(module):
    """Batches go to its GPU, and outputs come back, so that tests and oracles need not know."""
    if TRITON_DEVICE.type != "cpu":
        module.register_forward_pre_hook(_to_the_gpu)
        module.register_forward_hook(_to_the_cpu)
    return module


def _to_the_gpu(_, arguments):
    values = arguments[0].values()  # Of a TensorDict, they are its tensors.
    is_on_cpu = (values if isinstance(values, torch.Tensor) else next(iter(values))).is_cpu
    return arguments[0].to(TRITON_DEVICE) if is_on_cpu else None


def _to_the_cpu(_, __, output):
    cpu = torch.device("cpu")
    return {k: v.to(cpu) for k, v in output.items()} if isinstance(output, dict) else output.to(cpu)
