"""Traces, exported programs and ONNX files serve other batches than their example, or fail."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import jagrec
from jagrec import KeyedJaggedTensor
from tests import zoo
from tests.kinds import build, table

KIT, KEYS = zoo.Kit(), ["a", "b", "c"]


class Served(nn.Module):
    """It takes tensors, and uses a batch in each of the ways in which a model can."""

    def __init__(self):
        super().__init__()
        self.pooled, self.sequences = KIT.pooled(), KIT.sequences("a")
        self.head, self.keys = nn.Linear(24, 1), KEYS

    def forward(self, ids, lengths):
        features = KeyedJaggedTensor(self.keys, ids, lengths=lengths)
        scores = self.head(self.pooled(features).values()).squeeze(1)
        histories = self.sequences(features)["a"].to_padded_dense(3)
        return scores, histories, features["c"].to_padded_dense(2)


def tensors(samples):
    torch.manual_seed(samples)
    lengths = torch.randint(4, (3 * samples,))
    lengths[:1] = 2
    return torch.randint(9, (int(lengths.sum()),)), lengths


def as_onnx(model, example, shapes):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    proto = torch.onnx.export(program, verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        named = {i.name: t.numpy() for i, t in zip(session.get_inputs(), inputs, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, named)))

    return run


FORMS = {
    "script": lambda model, example, _: torch.jit.script(model),
    "trace": lambda model, example, _: torch.jit.trace(model, example),
    "export": lambda model, example, shapes: torch.export.export(
        model, example, dynamic_shapes=shapes
    ).module(),
    "onnx": as_onnx,
}
ONNX = pytest.param("onnx", marks=pytest.mark.extended)


def assert_fails(graph, *inputs):
    """The runtimes' errors have no other base in common."""
    with pytest.raises(Exception):  # noqa: B017, PT011
        graph(*inputs)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["script", "trace", "export", ONNX])
def test_a_graph_from_one_sample_serves_any_good_batch_and_no_bad_one(form):
    model = Served().eval()
    graph = FORMS[form](model, tensors(1), [{0: Dim.DYNAMIC}] * 2)
    for inputs in *map(tensors, (1, 2, 7)), (torch.arange(0), torch.zeros(6).long()):
        torch.testing.assert_close(graph(*inputs), model(*inputs))
    ids, lengths = torch.arange(6), torch.ones(6).long()
    for at, bad_id in (0, 20), (2, -1), (3, -20), (5, 9), (5, 2**62), (4, -(2**63)):
        assert_fails(graph, ids.index_fill(0, torch.tensor(at), bad_id), lengths)
    for bad_lengths in [
        [2, -1, 2, 1, 1, 1],
        [1, 1, 1, 1, 1, 0],
        [1, 1, 1, 1, 1, 2],
        [1, 1, 1, 1, 1, 1, 0],
        [2**63 - 1, 2**63 - 1, 2, 2, 2, 2],
    ]:
        assert_fails(graph, ids, torch.tensor(bad_lengths))
    torch.testing.assert_close(graph(ids, lengths), model(ids, lengths))


class Expanded(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = build("plain", [table("", 9, 3, "a")], is_weighted=True)

    def forward(self, ids, weights, offsets, inverse):
        features = KeyedJaggedTensor(
            ["a"], ids, weights, offsets=offsets, inverse_indices=(["a"], inverse)
        )
        return (self.tables(features).values(),)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # PyTorch's own, for the weights.
@pytest.mark.parametrize("form", ["trace", ONNX])
def test_graphs_without_assertions_fail_on_bad_weights_offsets_and_inverse_indices(form):
    model = Expanded().eval()
    good = torch.arange(4), torch.rand(4), torch.tensor([0, 1, 4]), torch.tensor([[1, 0, 1]])
    graph = FORMS[form](model, good, [{0: Dim.DYNAMIC}] * 3 + [{1: Dim.DYNAMIC}])
    other = torch.arange(5), torch.rand(5), torch.tensor([0, 2, 2, 5]), torch.tensor([[2, 0]])
    torch.testing.assert_close(graph(*other), model(*other))
    for at, bad in (1, [1.0] * 5), (2, [1, 2, 5]), (2, [0, 5, 4]), (3, [[0, -1]]), (3, [[2, 0]]):
        assert_fails(graph, *good[:at], torch.tensor(bad), *good[at + 1 :])


def test_with_lengths_as_a_matrix_a_dlrm_from_several_samples_serves_one():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = jagrec.DLRM(KIT.pooled(), 3, [8], [4, 1])

        def forward(self, dense, ids, lengths):
            return self.model(dense, KeyedJaggedTensor(KEYS, ids, lengths=lengths))

    def inputs(samples):
        ids, lengths = tensors(samples)
        return torch.randn(samples, 3), ids, lengths.view(3, samples)

    model, batch = Scorer(), Dim("batch")
    graph = FORMS["export"](model, inputs(4), ({0: batch}, {0: Dim("ids")}, {1: batch}))
    for given in map(inputs, (1, 9)):
        torch.testing.assert_close(graph(*given), model(*given))


def test_strict_export_from_one_sample_names_the_remedy():
    with pytest.raises(Exception, match="at least 2 samples"):
        torch.export.export(Served(), tensors(1), dynamic_shapes=[{0: Dim.AUTO}] * 2, strict=True)


@pytest.mark.parametrize("form", ["trace", "export"])
def test_what_a_recording_would_get_wrong_is_refused(form):
    skipping, mapped = Served(), jagrec.manage_collisions(Served())
    skipping.pooled = jagrec.EmbeddingBagCollection(KIT.tables(), out_of_range="skip")
    for model, remedy in (skipping, "out_of_range"), (mapped, r"id_maps\(features\)"):
        with pytest.raises(TypeError, match=remedy):
            FORMS[form](model, tensors(2), None)


def test_a_trace_follows_the_longest_row_and_refuses_a_list_of_rows():
    def rows(ids, lengths):
        return jagrec.JaggedTensor(ids, lengths=lengths)

    padded = torch.jit.trace(lambda *given: rows(*given).to_padded_dense(), tensors(1))
    assert padded(torch.arange(6), torch.tensor([1, 5])).tolist() == [[0] * 5, [1, 2, 3, 4, 5]]
    with pytest.raises(TypeError, match="to_padded_dense"):
        torch.jit.trace(lambda *given: tuple(rows(*given).to_dense()), tensors(1))


def test_a_trace_fails_on_a_bag_that_is_longer_than_its_position_weights():
    learned = jagrec.PositionWeightedModule(2).requires_grad_(False)

    def weights(ids, lengths):
        return learned(jagrec.JaggedTensor(ids, lengths=lengths)).weights()

    graph = torch.jit.trace(weights, (torch.arange(3), torch.tensor([1, 2])))
    assert graph(torch.arange(2), torch.tensor([2])).tolist() == [1, 1]
    assert_fails(graph, torch.arange(3), torch.tensor([3]))


def test_compiling_is_not_taken_for_exporting():
    torch.compiler.reset()
    tables = jagrec.manage_collisions(KIT.pooled()).eval()
    features, compiled = KIT.sparse(3), torch.compile(tables, backend="eager")
    torch.testing.assert_close(compiled(features).values(), tables(features).values())
