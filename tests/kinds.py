"""Every kind of collection behind one constructor, for tests that all of them must pass."""

import torch

import jagrec

POOLED = ["plain", "numba", "reference"]
SEQUENCE = [f"{kind}-sequence" for kind in POOLED]
FLOATS = [jagrec.DataType.FP32, jagrec.DataType.FP16, jagrec.DataType.BF16]
FUSED = ["numba", "reference"]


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
    return fused(configs, optimizer_type, options, backend=backend, **arguments)
