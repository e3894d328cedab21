"""Q-learning on sparse states, with a replay buffer and a target network; scripted for serving.

    python examples/q_network.py q_network.pt

A state is a user's topic and a bag of items seen. The action that matches the topic earns 1.
"""

import argparse
import copy
import random
from collections import deque
from pathlib import Path

import torch
from torch import nn

import jagrec
from jagrec import KeyedJaggedTensor

TOPICS, ITEMS, ACTIONS = 12, 100, 4
DISCOUNT, EXPLORATION, TARGET_STEP = 0.5, 0.3, 0.05


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        topic = jagrec.EmbeddingBagConfig(TOPICS, 16, "topic")
        seen = jagrec.EmbeddingBagConfig(ITEMS, 16, "seen", pooling=jagrec.PoolingType.MEAN)
        self.tables = jagrec.EmbeddingBagCollection([topic, seen])
        self.values = nn.Sequential(jagrec.MLP(32, [32]), nn.Linear(32, ACTIONS))

    def forward(self, states: KeyedJaggedTensor) -> torch.Tensor:
        return self.values(self.tables(states).values())


def new_state() -> tuple[KeyedJaggedTensor, int]:
    """With its best action."""
    topic, seen = random.randrange(TOPICS), random.sample(range(ITEMS), random.randrange(5))
    ids, lengths = torch.tensor([topic, *seen]), torch.tensor([1, len(seen)])
    return KeyedJaggedTensor(["topic", "seen"], ids, lengths=lengths), topic % ACTIONS


def learn(network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, steps) -> None:
    states, actions, rewards, following = zip(*steps, strict=True)
    with torch.no_grad():
        later = target(KeyedJaggedTensor.concat_samples(list(following))).amax(1)
    values = network(KeyedJaggedTensor.concat_samples(list(states)))
    taken = values.gather(1, torch.tensor(actions).unsqueeze(1)).squeeze(1)
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(taken, torch.tensor(rewards) + DISCOUNT * later).backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
            slow.lerp_(fast, TARGET_STEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="where to save the scripted network")
    options = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    network = QNetwork()
    target = copy.deepcopy(network).requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

    replay = deque(maxlen=1_000)
    state, best = new_state()
    for step in range(1, 1_001):
        explores = random.random() < EXPLORATION
        action = random.randrange(ACTIONS) if explores else int(network(state).argmax())
        following, next_best = new_state()
        replay.append((state, action, float(action == best), following))
        state, best = following, next_best
        if step >= 32 and step % 5 == 0:
            learn(network, target, optimizer, random.sample(replay, 32))

    torch.jit.script(network.eval()).save(options.out)
    states, best = zip(*(new_state() for _ in range(200)), strict=True)
    chosen = torch.jit.load(options.out)(KeyedJaggedTensor.concat_samples(list(states))).argmax(1)
    print(f"best action in {(chosen == torch.tensor(best)).float().mean():.0%} of new states")


if __name__ == "__main__":
    main()
