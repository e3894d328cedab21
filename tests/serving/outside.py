"""Serve exports with no jagrec, as docs/serving.md says to. Run as: outside.py JOBS.json"""

import datetime
import json
import math
import re
import sys
import unicodedata
from pathlib import Path

import mmh3
import numpy as np
from pyarrow import parquet

sys.modules["jagrec"] = None


def load(folder, about):
    path = str(folder / about["file"])
    if about["format"] == "jagrec-onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [one["name"] for one in about["inputs"]]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]
    import torch

    module = torch.jit.load(path) if path.endswith(".pt") else torch.export.load(path).module()
    return lambda *inputs: module(*map(torch.from_numpy, inputs)).detach().numpy()


def id_of(text):
    if text.lstrip("-").isdecimal() and str(int(text)) == text and -(2**63) <= int(text) < 2**63:
        return int(text)
    word = 0xCBF29CE484222325
    for byte in text.encode():
        word = (word ^ byte) * 0x100000001B3 % 2**64
    return word - 2**64 * (word >= 2**63)


def hash_of(text):
    low, high = mmh3.hash64(id_of(text).to_bytes(8, "little", signed=True) + bytes(8), signed=False)
    return low ^ high


def seconds_of(text):
    return datetime.datetime.fromisoformat(text + "Z").timestamp()


class Events:
    def __init__(self, folder, about):
        self.about, self.log = about, parquet.read_table(folder / about["file"]).to_pylist()

    def before(self, row):
        """Return the row's time, the earlier events, and those of each entity."""
        about = self.about
        text = row[about["time"]] if about["time"] else ""
        now = seconds_of(text) if text else self.log[-1]["time"] + 1
        log = [event for event in self.log if event["time"] < now]
        roles = {"user": ["user"], "item": ["item"], "pair": ["user", "item"]}
        return now, {"log": log} | {
            entity: [
                (place, event)
                for place, event in enumerate(log)
                if all(row[about[r]] and event[r] == id_of(row[about[r]]) for r in names)
            ]
            for entity, names in roles.items()
        }

    def value(self, entry, row):
        now, found = self.before(row)
        log, take = found["log"], entry["take"]
        numbered = (
            list(enumerate(log)) if entry["events_of"] == "log" else found[entry["events_of"]]
        )
        events = [event for _, event in numbered]
        if take == "age":
            return math.log1p(now - events[-1]["time"]) / 8 if events else 0
        if take in ("count", "recent"):
            first = len(log) - int(len(log) * self.about["recent_share"]) if take == "recent" else 0
            return math.log1p(sum(place >= first for place, _ in numbered)) / 2

        def shrunk(events, prior):
            labels = [y for e in events if not math.isnan(y := e[f"label_{entry['label']}"])]
            weight = self.about["prior_weight"]
            return (sum(labels) + weight * prior) / (len(labels) + weight)

        prior = shrunk(log, 0)
        return shrunk(events[-self.about["latest_events"] * (take == "latest") :], prior) - prior

    def bag(self, feature, row):
        is_liked = feature.about["events_list"] == "liked_items"
        events = [e for _, e in self.before(row)[1]["user"] if e["item"] != id_of("")]
        events = [e for e in events if (e["label_0"] > 0) == is_liked][-self.about["list_length"] :]
        return [
            e["item_row"] if "item_row" in e else feature.entry(str(e["item"]))["row"]
            for e in events
        ]


class Sparse:
    def __init__(self, folder, about):
        self.about, table = about, parquet.read_table(folder / about["known_ids"])
        self.key = id_of if table["id"].type == "int64" else str
        self.known = {entry["id"]: entry for entry in table.to_pylist()}

    def entry(self, text):
        if self.key(text) in self.known:
            return self.known[self.key(text)]
        place = hash_of(text) % self.about["shared_rows"]
        popularity = self.about.get("shared_popularity", {place: None})[place]
        return {"row": self.about["first_shared_row"] + place, "popularity": popularity}

    def bag(self, text):
        separator = self.about.get("list_separator")
        items = filter(None, text.split(separator)) if separator else [text]
        if words := self.about.get("words"):
            found = re.findall(words["pattern"], unicodedata.normalize("NFKC", text).casefold())
            items = [str(hash_of(word) % words["buckets"]) for word in found[: words["most"]]]
        return [self.entry(item)["row"] for item in items]


def list_value(about, row):
    earlier = [item for item in row[about["column"]].split("|") if item][::-1]
    if about["take"] == "list_length":
        return math.log1p(len(earlier))
    if about["take"] == "list_matches":
        return math.log1p(earlier.count(row[about["item"]]))
    return 1 / (1 + earlier.index(item)) if (item := row[about["item"]]) in earlier else 0


def dense_value(about, row, sparse, events):
    if "events_of" in about:
        return events.value(about, row)
    take, text = about["take"], row[about["column"]]
    if take == "popularity":
        return sparse[about["column"]].entry(text)["popularity"]
    if take.startswith("list_"):
        value = list_value(about, row)
    elif take == "is_missing" or not text:
        return float(take == "is_missing" and not text)
    elif take == "element":
        value = float(text.strip("[]").split(",")[about["index"]])
    elif take in ("number", "signed_log"):
        value = float(text)
        value = math.copysign(math.log1p(abs(value)), value) if take == "signed_log" else value
    else:
        value = seconds_of(text)
        if take != "seconds":
            span = 86400 * (7 if take.startswith("week") else 1)
            value = getattr(math, take[-3:])(2 * math.pi * (value % span) / span)
    return (min(max(np.float32(value), about["min"]), about["max"]) - about["mean"]) / about["std"]


def serve(folder, batches):
    about = json.loads((folder / "export.json").read_text())
    run, found = load(folder, about), []
    features = [Sparse(folder, one) for one in about["sparse"]]
    sparse = {one.about.get("column"): one for one in features}
    events = Events(folder, about["events"]) if "events" in about else None
    for rows in batches:
        for join in about["joins"]:
            side = {
                one[join["on"]]: one
                for one in parquet.read_table(folder / join["file"]).to_pylist()
            }
            cells = [side.get(row[join["on"]], {}) for row in rows]
            rows = [
                {name: "" if own.get(name) is None else str(own[name]) for name in join["columns"]}
                | row
                for row, own in zip(rows, cells, strict=True)
            ]
        dense = [[dense_value(d, row, sparse, events) for d in about["dense"]] for row in rows]
        bags = [
            [
                one.bag(row[one.about["column"]]) if "column" in one.about else events.bag(one, row)
                for row in rows
            ]
            for one in features
        ]
        inputs = [
            np.array(dense, np.float32),
            np.array([row for feature in bags for bag in feature for row in bag], np.int64),
            np.array([list(map(len, feature)) for feature in bags], np.int64),
        ]
        found += run(*inputs).tolist()
    dense, ids, lengths = inputs
    past_its_table = np.append(about["sparse"][0]["table_rows"], ids[1:])
    refused = 0
    negative = lengths.copy()
    negative[:2, 0] = -1, lengths[:2, 0].sum() + 1
    bad_ids = past_its_table, -1 - ids, np.append(ids, 0)
    for bad in *((wrong, lengths) for wrong in bad_ids), (ids, negative):
        try:
            run(dense, *bad)
        except Exception:
            refused += 1
    return {"predictions": found, "refused": refused}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([serve(Path(folder), jobs["batches"]) for folder in jobs["folders"]]))
