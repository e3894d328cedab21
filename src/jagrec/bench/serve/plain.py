"""The peer: the FastAPI route around `Predictor.predict` that a user would write, in two ways."""

import gc
import sys
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from jagrec.machine.network import LOOPBACK, bound_socket
from jagrec.serving.predictor import Predictor


def main(model: str) -> None:
    torch.set_num_threads(1)
    app, predictor = FastAPI(), Predictor.load(model)

    @app.post("/async")
    async def in_the_loop(body: dict[str, Any]) -> dict[str, list[float]]:
        return {"predictions": predictor.predict(body["rows"]).tolist()}

    @app.post("/threads")
    def on_threads(body: dict[str, Any]) -> dict[str, list[float]]:
        return {"predictions": predictor.predict(body["rows"]).tolist()}

    gc.freeze()
    with bound_socket(LOOPBACK, 0) as listener:
        listener.listen(2048)
        print(f"Serving at http://{LOOPBACK}:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
