"""A generated shop: a log of visits with two outcomes, and tables of its users and items."""

import datetime

import numpy as np

WORDS = {True: ["splendid", "fine", "good"], False: ["dreadful", "poor", "bad"]}


def items(count=60, seed=0):
    """An item's quality shows in its words, and its size in its vector."""
    random, found = np.random.default_rng(seed), []
    for i in range(count):
        is_good, size = bool(random.integers(2)), float(random.normal())
        found.append(
            {
                "item": f"i{i}",
                "about": f"A {random.choice(WORDS[is_good]).title()} thing, no. {i}!",
                "shape": str([round(x, 3) for x in (size, float(random.normal()), -size)]),
                "price": round(float(random.uniform(1, 50)), 2),
                "appeal": 1.5 * (2 * is_good - 1) + size,
            }
        )
    return found


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def visits(rows, catalogue, seed=0, users=25):
    """Two visits share each minute. `spend` is missing in a third of them."""
    random, start, found = np.random.default_rng(seed), datetime.datetime(2024, 1, 1), []
    for row in range(rows):
        item, user = catalogue[random.integers(len(catalogue))], int(random.integers(users))
        logit = item["appeal"] + user % 3 - 1
        found.append(
            {
                "user": f"u{user}" if row % 17 else "",
                "item": item["item"],
                "when": str(start + datetime.timedelta(minutes=row // 2)),
                "basket": "|".join(f"i{i}" for i in random.integers(60, size=random.integers(40))),
                "clicked": int(random.random() < 1 / (1 + np.exp(-logit))),
                "spend": None if row % 3 == 0 else round(100 + 10 * logit + random.normal(), 2),
            }
        )
    return found
