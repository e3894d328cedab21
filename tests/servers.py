"""Run `jagrec serve` on a free port of loopback, and talk to it."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Reply(NamedTuple):
    status: int
    body: object
    headers: object


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    log_file: Path
    headers: dict

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_file.read_text()

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=None, connection=None):
        """A body that is not bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body, default=str).encode()
        with contextlib.nullcontext(connection) if connection else self.connect() as own:
            own.request(
                "GET" if body is None else "POST", path, body, self.headers | (headers or {})
            )
            reply = own.getresponse()
            content = reply.read()
        is_json = reply.headers["content-type"] == "application/json"
        return Reply(reply.status, json.loads(content) if is_json else content, reply.headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        samples = [
            sample for family in families for sample in family.samples if sample.name == name
        ]
        return sum(one.value for one in samples if labels.items() <= one.labels.items())


@contextlib.contextmanager
def serving(*arguments, key=""):
    command = [sys.executable, "-m", "jagrec", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        variables = os.environ | {"JAGREC_API_KEY": key}
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=variables
        )
        with process:
            try:
                line = process.stdout.readline()
                assert line, Path(log.name).read_text()
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                yield Server(process, int(line.rpartition(":")[2]), Path(log.name), headers)
            finally:
                process.terminate()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it has not come about"
        time.sleep(0.02)
