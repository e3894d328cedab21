import copy

import pytest
import torch

import jagrec
from tests.oracle import batch

FILMS = [2, 0, 2, 1]
FEATURES = batch({"user": [[0], [1], [2, 3], []], "film": [[film] for film in FILMS]})


def build(sizes=(6, 3), **options):
    tables = [jagrec.EmbeddingBagConfig(4, dim, key) for key, dim in (("user", 8), ("film", 5))]
    return jagrec.TwoTower(*[jagrec.EmbeddingBagCollection([t]) for t in tables], sizes, **options)


@pytest.mark.parametrize("shares", [None, torch.tensor([0.5, 0.1, 0.5, 0.2])])
def test_the_loss_is_a_softmax_over_the_batchs_other_candidates(shares):
    model = build(temperature=0.3)
    queries, candidates = model(FEATURES)
    torch.testing.assert_close(torch.cat([queries, candidates]).norm(dim=1), torch.ones(8))
    in_the_batch = torch.tensor([2, 1, 2, 1]) / 4
    odds = (queries @ candidates.T / 0.3).exp() / (in_the_batch if shares is None else shares)
    chances = [
        odds[i, i] / sum(odds[i, j] for j in range(4) if j == i or FILMS[j] != FILMS[i])
        for i in range(4)
    ]
    found = model.loss(FEATURES, torch.tensor(FILMS), shares)
    torch.testing.assert_close(found, -torch.stack(chances).log().mean())


def test_by_default_the_probabilities_are_those_of_the_training_batches_so_far():
    model, films = build(), torch.tensor(FILMS)
    model.loss(FEATURES, torch.tensor([0, 0, 0, 3]))
    model.eval().loss(FEATURES, torch.tensor([1, 1, 1, 1]))
    expected = model.loss(FEATURES, films, torch.tensor([2, 4, 2, 1]) / 8)
    torch.testing.assert_close(model.loss(FEATURES, films), expected)


def test_the_counts_halve_as_training_goes_on():
    model, films = build(), torch.tensor(FILMS)
    model._counts._size = 5  # So that they halve after every 20 ids.
    for ids in [[0, 0, 0, 0]] * 5 + [[1, 1, 1, 0]] * 5 + [[2, 2, 2, 2]]:
        model.loss(FEATURES, torch.tensor(ids))
    counts = torch.tensor([20 / 4 + 5 / 2 + 1, 15 / 2 + 1, 4 + 2])
    expected = model.loss(FEATURES, films, counts[films])
    torch.testing.assert_close(model.loss(FEATURES, films), expected)


@pytest.mark.slow
@pytest.mark.extended
def test_the_loss_is_the_same_compiled_and_after_inference():
    torch.compiler.reset()
    model, films = build(), torch.tensor(FILMS)
    model, other = copy.deepcopy(model), copy.deepcopy(model)
    with torch.inference_mode():
        other.loss(FEATURES, films)
    compiled = torch.compile(other.loss, backend="aot_eager", fullgraph=True)
    for step in range(12):  # More than the compiler's limit on recompiling.
        ids = (films + step) % 5
        torch.testing.assert_close(compiled(FEATURES, ids), model.loss(FEATURES, ids))


def test_the_default_loss_learns_that_popular_candidates_are_likely():
    def features(**columns):
        ids = torch.cat(list(columns.values()))
        return jagrec.KeyedJaggedTensor(list(columns), ids, lengths=torch.ones_like(ids))

    shares = 1 / torch.arange(1.0, 101)
    tables = [jagrec.EmbeddingBagConfig(n, 8, key) for key, n in (("user", 1), ("film", 100))]
    model = jagrec.TwoTower(*[jagrec.EmbeddingBagCollection([t]) for t in tables], [8])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        films = torch.multinomial(shares, 64, replacement=True)
        optimizer.zero_grad()
        model.loss(features(user=0 * films, film=films), films).backward()
        optimizer.step()
    queries, candidates = model(features(user=torch.zeros(100).long(), film=torch.arange(100)))
    logits = (queries * candidates).sum(1) / model.temperature
    assert torch.corrcoef(torch.stack([logits, shares.log()]))[0, 1] > 0.85


def test_a_tower_needs_only_its_own_features_and_the_model_scripts():
    model = build()
    assert torch.equal(model.candidate_tower(FEATURES.split([1, 1])[1]), model(FEATURES)[1])
    for graph in torch.jit.script(model), torch.fx.symbolic_trace(model):
        torch.testing.assert_close(graph(FEATURES), model(FEATURES))


def test_what_cannot_work_is_refused():
    for make, message in [
        (lambda: build([]), "layer_sizes is empty"),
        (lambda: build(temperature=0), "temperature is 0"),
        (lambda: build().loss(FEATURES, torch.arange(3)), r"ids has shape \[3\], not \[4\]"),
        (lambda: build().loss(FEATURES, torch.arange(4), torch.zeros(4)), "above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
