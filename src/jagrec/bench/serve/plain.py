"""The peer: the FastAPI route around `Predictor.predict` that a user would write, in two ways."""

import gc
import socket
import sys
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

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
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
