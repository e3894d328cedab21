"""Serve exports with no jagrec, as docs/serving.md says to. Run as: outside.py JOBS.json"""

import datetime
import json
import math
import sys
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


class Sparse:
    def __init__(self, folder, about):
        self.about, table = about, parquet.read_table(folder / about["known_ids"])
        self.key = id_of if table["id"].type == "int64" else str
        self.known = {entry["id"]: entry for entry in table.to_pylist()}

    def entry(self, text):
        if self.key(text) in self.known:
            return self.known[self.key(text)]
        low, high = mmh3.hash64(
            id_of(text).to_bytes(8, "little", signed=True) + bytes(8), signed=False
        )
        place = (low ^ high) % self.about["shared_rows"]
        popularity = self.about.get("shared_popularity", {place: None})[place]
        return {"row": self.about["first_shared_row"] + place, "popularity": popularity}

    def bag(self, text):
        separator = self.about.get("list_separator")
        items = filter(None, text.split(separator)) if separator else [text]
        return [self.entry(item)["row"] for item in items]


def dense_value(about, text, sparse):
    take = about["take"]
    if take == "popularity":
        return sparse[about["column"]].entry(text)["popularity"]
    if take == "is_missing" or not text:
        return float(take == "is_missing" and not text)
    if take in ("number", "signed_log"):
        value = float(text)
        value = math.copysign(math.log1p(abs(value)), value) if take == "signed_log" else value
    else:
        value = datetime.datetime.fromisoformat(text + "Z").timestamp()
        if take != "seconds":
            span = 86400 * (7 if take.startswith("week") else 1)
            value = getattr(math, take[-3:])(2 * math.pi * (value % span) / span)
    return (min(max(np.float32(value), about["min"]), about["max"]) - about["mean"]) / about["std"]


def serve(folder, batches):
    about = json.loads((folder / "export.json").read_text())
    run, found = load(folder, about), []
    sparse = {one["column"]: Sparse(folder, one) for one in about["sparse"]}
    for rows in batches:
        dense = [[dense_value(d, row[d["column"]], sparse) for d in about["dense"]] for row in rows]
        bags = [[feature.bag(row[name]) for row in rows] for name, feature in sparse.items()]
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
