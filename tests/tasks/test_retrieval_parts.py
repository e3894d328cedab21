"""Windows, the loss, trends and the blend, each against a plain computation."""

import itertools

import numpy as np
import pytest
import torch

from jagrec.data.events.histories import Histories
from jagrec.modules.attention import SequenceEncoder
from jagrec.tasks.retrieval import fitting
from jagrec.tasks.retrieval.blend import PRIOR, Blend, records_of
from jagrec.tasks.retrieval.neighbours import Neighbours
from jagrec.tasks.retrieval.softmax import Negatives, target_losses
from jagrec.tasks.retrieval.trends import HALF_LIVES, Trends
from jagrec.tasks.retrieval.windows import window_batch, windows_of


def log_of(seed, users=12, items=30, events=150, times=12):
    random = np.random.default_rng(seed)
    who, what, when = (random.integers(n, size=events) for n in (users, items, times))
    return Histories.grouped(who, what.astype(np.int32), when + 0.0, users)


@pytest.mark.parametrize("seed", range(8))
def test_each_event_is_predicted_once_from_all_of_the_basket_before_its_own(seed):
    log, max_len = log_of(seed, times=2 + seed**2), 1 + seed
    windows = windows_of(log, max_len)
    batch, found = window_batch(log, windows, has_times=True), []
    assert batch.inputs.lengths.max() <= max_len
    targets = [at for *_, first, end in windows for at in range(first, end)]
    assert batch.targets.tolist() == log.items[targets].tolist()
    assert batch.inputs.times[batch.sources, 1].tolist() == log.times[targets].tolist()
    for start, end in zip(log.starts, log.ends, strict=True):
        for at in range(start, end):
            earlier = [k for k in range(start, end) if log.times[k] < log.times[at]]
            found += [(at, earlier[-1])] if earlier else []
    assert sorted(zip(targets, batch.keys[batch.sources].tolist(), strict=True)) == found


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.randn(30, 4))
        self.encoder = SequenceEncoder(4, 5, 1, 1, 0, True)

    def forward(self, *inputs):
        return self.encoder(*inputs)

    def item_vectors(self, items, _):
        return self.rows[items]


@pytest.mark.parametrize("size", [8, 100])
def test_the_loss_corrects_for_sampling_and_masks_the_target(size):
    log, network, counts = log_of(0), Network(), np.arange(30.0) ** 2
    batch, sampler = window_batch(log, windows_of(log, 5), False), Negatives(counts, size)
    with torch.random.fork_rng():
        negatives, corrections = sampler.draw()
    found = target_losses(network, batch, sampler)
    queries = network(network.rows[batch.inputs.items], batch.inputs.lengths)
    logits = queries[batch.sources] @ network.rows.T
    wrong = (logits[:, negatives] + corrections).masked_fill(
        batch.targets[:, None] == negatives, -1e9
    )
    expected = -torch.cat([logits.gather(1, batch.targets[:, None]), wrong], 1).log_softmax(1)[:, 0]
    results = [(loss, torch.autograd.grad(loss.sum(), network.rows)) for loss in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    weights = torch.zeros(30)
    for _ in range(1000):
        negatives, corrections = sampler.draw()
        weights[negatives] += corrections.exp() / 1000
    assert weights[0] == 0
    assert weights[8:].tolist() == pytest.approx([1] * 22, abs=0.3)


def test_fresh_events_age_the_others_by_their_number():
    log, later = log_of(0), np.array([20.0, 20, 21, 10**9])
    trends = Trends.of(log, 30, has_times=True).with_events(np.array([3, 4, 3, 5]), later)
    items, times = np.r_[log.items, 3, 4, 3, 5], np.r_[log.times, later]
    ages = (times > times[:, None]).sum(1) / 150
    expected = np.stack([np.bincount(items, 0.5 ** (ages / life), 30) for life in HALF_LIVES], 1)
    np.testing.assert_allclose(trends.counts, expected, atol=1e-5)


@pytest.mark.parametrize("allows_seen", [False, True])
def test_fitting_minimises_the_loss_of_the_scores_that_lists_use(allows_seen):
    before, after = log_of(1, users=40, events=400), log_of(2, users=40, events=400)
    trends, queries, vectors = Trends.of(before, 30, True), torch.randn(40, 4), torch.randn(30, 4)

    def loss_of(blend):
        scaled, changes = blend.applied(queries, records_of(before, trends, allows_seen))
        scores, own = (
            (scaled @ vectors.T).numpy(),
            (np.arange(40).repeat(np.diff(changes.bounds)), changes.items),
        )
        scores[own] = scores[own] * changes.factors + changes.terms
        chances, total = torch.from_numpy(scores + blend.bias(trends)).softmax(1), 0
        for user, row in enumerate(chances.numpy()):
            row = row[np.unique(after[user : user + 1].flat()[1])]
            total -= np.mean(np.log(row[row > 0] + 0.01) + 0.1 * np.log(row[row > 0]))
        return total

    def penalised(blend):
        return evidence.loss(blend) + sum((blend.weights[k] - v) ** 2 for k, v in PRIOR.items()) / 2

    evidence = fitting.evidence_of(
        before, after, queries, vectors, trends, np.ones(30, bool), allows_seen
    )
    blend = Blend({name: value + 0.01 * k for k, (name, value) in enumerate(PRIOR.items())})
    assert evidence.loss(blend) == pytest.approx(loss_of(blend), rel=1e-5)
    fitted = fitting.fit(evidence).blend
    for name, change in itertools.product(PRIOR, (-1, 1)):
        other = Blend(fitted.weights | {name: fitted.weights[name] + change})
        assert penalised(other) > penalised(fitted)
    assert abs(fitted.weights["network"]) < 0.2  # These queries are noise.


def test_neighbours_have_the_highest_cosines_and_their_sums_fade():
    log, had = log_of(3), np.zeros((12, 30))
    had[log.flat()[:2]] = 1
    cosines = had.T @ had / (np.sqrt(np.outer(had.sum(0), had.sum(0))) + 10) * (1 - np.eye(30))
    few = Neighbours.of(log, 30, 4)
    np.testing.assert_allclose(few.cosines, -np.sort(-cosines)[:, :4], rtol=1e-6)
    np.testing.assert_allclose(few.cosines, np.take_along_axis(cosines, few.items, 1), rtol=1e-6)
    keys, sums = Neighbours.of(log, 30, 30).near(log, np.array([29]))
    for key, found in zip(keys, sums, strict=True):
        own = cosines[log[np.array([key >> 32])].flat()[1][::-1], key & 0xFFFFFFFF]
        assert found.tolist() == pytest.approx([own.sum(), own @ 0.5 ** np.arange(len(own))])
