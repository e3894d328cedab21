"""Compile what the back end would launch, with no GPU. With --all, every optimizer and dtype."""

import itertools
import json
import sys
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from jagrec import KeyedJaggedTensor
from jagrec.engine.layouts import Layouts, row_by_row
from jagrec.kernels.gpu import backend, launching, lookup, probe, route, update
from jagrec.kernels.interface import Table
from jagrec.kernels.optimizers import KINDS, Hyperparameters
from tests.kinds import table

TYPES = {torch.int32: "*i32", torch.int64: "*i64", torch.float32: "*fp32"}
compiled, vectorised = {}, set()


def compile_instead(kernel, _, *arguments, **constants):
    kinds = [
        TYPES[a.dtype] if torch.is_tensor(a) else "i32" if a < 2**31 else "i64" for a in arguments
    ]
    signature = dict(zip(kernel.arg_names, kinds, strict=False))
    source = triton.compiler.ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    done = compiled.setdefault(kernel.__name__, set())
    for capability in sorted({80, 90} - done) or [90]:
        result = triton.compile(
            source, target=GPUTarget("cuda", capability, 32), options=launching.OPTIONS
        )
        assert result.asm["cubin"]
        done.add(capability)
        if "ld.global.v4" in result.asm["ptx"]:
            vectorised.add(kernel.__name__)


def shard(dim, dtype, kind, is_cut=False, only_measures=False):
    state = tuple(torch.zeros((3,) if slot.per_row else (3, dim)) for slot in kind.state)
    whole = Table(torch.zeros(3, dim, dtype=dtype), False, kind, state, 0, 0)
    return whole._replace(
        statistics=torch.zeros(3, 2) if is_cut else None, only_measures=only_measures
    )


def main():
    shards = [
        shard(128, torch.float32, KINDS["rowwise_adagrad"]),
        shard(10, torch.float16, KINDS["lamb"], True),
    ]
    packed = [4]
    if "--all" in sys.argv:
        dtypes, packed = itertools.cycle([torch.float32, torch.float16, torch.bfloat16]), [8, 4, 2]
        dims = itertools.cycle([1, 32])
        shards += [shard(next(dims), next(dtypes), kind) for kind in KINDS.values()]
        shards += [shard(8, torch.float32, f, True, True) for f in KINDS.values() if f.statistics]
    rows, options = torch.zeros(200, dtype=torch.int64), Hyperparameters(*[0.5] * 10)
    with (
        mock.patch.object(backend, "launch", compile_instead),
        mock.patch.object(probe, "launch", compile_instead),
    ):
        for number, one in enumerate(shards):
            kernels, listed = backend.TritonBackend([one]), row_by_row([0], [200], [one.dim], rows)
            if number % 2:
                listed = listed._replace(weights=torch.ones(200), offsets=listed.offsets[:2])
                kernels.weight_gradients(listed, torch.empty(listed.shape))
            else:
                kernels.look_up(listed)
            kernels.update(listed, torch.empty(listed.shape), [options], torch.ones(1).long())
        for bits in packed:
            one = Table(
                torch.zeros(3, 2 * bits + 4).byte(), False, None, (), 0, 0, 0, 0, 16, bits=bits
            )
            backend.TritonBackend([one]).look_up(listed._replace(weights=torch.ones(200)))
        features = KeyedJaggedTensor(["t"], rows, lengths=torch.tensor([200]))
        kernels.route(
            features, Layouts([table("", 3, 8, "t", ["t"])]).of(features, True), False, False
        )
        probe._launch(probe.find, *[rows] * 6)
        probe._place([], np.array([1]), *[rows] * 4)
    kernels = [route.route, lookup.pool, update.list_uses, update.sum_later_pieces]
    kernels += [update.update_rows, probe.find, probe.claim, probe.take_slots]
    found = {"kernels": [kernel.__name__ for kernel in kernels], "vectorised": sorted(vectorised)}
    print(json.dumps(found | {"compiled": {name: sorted(done) for name, done in compiled.items()}}))


if __name__ == "__main__":
    main()
