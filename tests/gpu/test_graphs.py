"""A step in a CUDA graph: on a GPU, or in the pretend device's likeness of one."""

import contextlib
import copy

import pytest
import torch

import jagrec
from jagrec import DataType, KeyedJaggedTensor
from tests import pretend
from tests.kinds import TRITON_DEVICE as DEVICE
from tests.kinds import table
from tests.oracle import OPTIMIZERS

pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="test_pretend.py runs these")
TABLES = [table("", 50, 8, "a", data_type=DataType.BF16), table("", 9, 8, "b")]


@contextlib.contextmanager
def capture():
    if pretend.IS_ON:
        from tests.pretend import services

        with services.capture() as replay:
            yield replay
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay


def draw():
    """Twelve ids, in bags of any lengths."""
    lengths = torch.randint(6, (12,)).bincount(minlength=6)
    return KeyedJaggedTensor(["a", "b"], torch.randint(9, (12,)), lengths=lengths).to(DEVICE)


def learn(module, features):
    module(features).values().square().sum().backward()


def from_offsets(features):
    return KeyedJaggedTensor(features.keys(), features.values(), offsets=features.offsets())


@pytest.mark.parametrize("form", [KeyedJaggedTensor.sync, from_offsets])
def test_replays_train_as_eager_steps_do_and_a_bad_batch_is_reported(form):
    module = jagrec.FusedEmbeddingBagCollection(TABLES, *OPTIMIZERS["adam"], device=DEVICE)
    static = form(draw())
    for _ in range(2):
        learn(module, static)
    eager = copy.deepcopy(module)
    with capture() as replay:
        learn(module, static)
    for is_bad in False, True, False:
        static.copy_(features := draw())
        if is_bad:
            static.values()[-1:] = 50
        else:
            learn(eager, features)
        replay()
    with pytest.warns(UserWarning, match="wrong id or length"):
        found = module.state_dict(), module.fused_optimizer().state_dict()["state"]
    expected = eager.state_dict(), eager.fused_optimizer().state_dict()["state"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="batch 3 of"):
        module(static)


def test_a_replayed_look_up_gives_nan_for_a_bad_batch():
    plain = jagrec.EmbeddingBagCollection(TABLES, device=DEVICE)
    module, static = jagrec.quantize_inference_model(plain), draw()
    module(static)
    with capture() as replay:
        output = module(static).values()
    static.copy_(features := draw())
    replay()
    assert output.equal(module(features).values())
    static.values()[:1] = -1
    replay()
    assert output.isnan().all()
    with pytest.raises(ValueError, match="wrong id or length"):
        module(features)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_step_that_needs_the_host_says_so():
    tables = [table("sequence", 50, 8, name) for name in "ab"]
    module = jagrec.FusedEmbeddingCollection(tables, *OPTIMIZERS["sgd"], device=DEVICE)
    module(static := draw())
    with pytest.raises(RuntimeError, match="cannot be captured"), capture():
        module(static)
