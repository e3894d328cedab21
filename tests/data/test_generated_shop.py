import pandas as pd

from tests.commands import jagrec


def test_the_shops_log_is_in_order_and_follows_its_seed(tmp_path):
    def log(name, seed):
        path = tmp_path / name
        flags = "--events", "--rows", 9000, "--seed", seed, "--out", path
        assert jagrec("data", "generate", *flags).status == 0
        return pd.read_csv(path, parse_dates=["date"])

    first = log("a.csv", 0)
    assert list(first) == ["customer", "product", "date"]
    assert (len(first), first["product"].nunique()) == (9000, 300)
    assert first.date.is_monotonic_increasing
    assert first.equals(log("b.csv.gz", 0))
    assert log("c.csv", 1).date.min() > first.date.max()
