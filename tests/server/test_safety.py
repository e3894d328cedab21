import gzip
import json
import os
import shutil
import socket
import threading

import pytest

from tests.commands import refusal
from tests.servers import serving, wait_until

KEY = "a-secret-of-some-length"
LIMITS = "--max-body", "100KB", "--max-rows", 200, "--max-queue", 3, "--client-timeout", 1


@pytest.fixture(scope="module")
def server(shop):
    with serving(shop / "ranking-0", *LIMITS, "--allow-host", "shop.test", key=KEY) as started:
        yield started


def begun(server, body, length=None):
    """A connection that has sent a request, or its start."""
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    client.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return client


def status_of(client):
    with client:
        return int(client.recv(1 << 16).split()[1])


def test_another_address_needs_a_key_or_the_flag(shop, monkeypatch):
    monkeypatch.delenv("JAGREC_API_KEY", raising=False)
    monkeypatch.setattr("jagrec.launch.launcher.tune", lambda: None)
    assert "JAGREC_API_KEY" in refusal("serve", shop / "ranking-0", "--host", "0.0.0.0")
    assert "MODEL is then" in refusal("serve", shop / "ranking-0", "--ranker", shop / "ranking-0")
    assert "is a delta" in refusal("serve", shop / "ranking-delta-1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(
            "serve", shop / "ranking-0", "--port", taken.getsockname()[1]
        )


def test_the_key_is_needed_for_all_but_health_and_the_page_and_nothing_private_is_logged(
    server, rows
):
    for wrong in "", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é":
        headers = {"Authorization": wrong}
        for path, body in (
            ("/predict", {"rows": rows}),
            ("/metrics", None),
            ("/model", None),
            ("/v2", None),
        ):
            reply = server.ask(path, body, headers)
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert [server.ask(path, None, headers).status for path in ("/", "/health")] == [200, 200]
    assert server.ask("/predict", {"rows": [rows[0] | {"shop": "private"}] * 60}).status == 200
    assert server.ask("/predict", {"rows": [rows[0] | {"price": "private"}]}).status == 422
    assert server.log == ""


def test_on_loopback_foreign_hosts_and_origins_are_refused(server):
    own = f"localhost:{server.port}"
    cases = [({"Host": name}, 200) for name in (own, "127.0.0.1", "[::1]:80", "SHOP.test")]
    cases += [({"Host": name}, 403) for name in ("evil.test", "127.0.0.1.evil.test", "[", "")]
    cases += [
        ({"Host": own, "Origin": f"http://{own}"}, 200),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ]
    cases += [
        ({"Host": own, "Origin": name}, 403)
        for name in ("null", "http://localhost:1", "http://evil.test")
    ]
    assert [(one, server.ask("/predict", {"rows": []}, one).status) for one, _ in cases] == cases


def test_each_limit_has_its_status(server, rows):
    assert status_of(begun(server, b"", length=10**12)) == 413
    assert server.ask("/predict", {"rows": [{}] * 201}).status == 413
    assert (
        server.ask("/rank", {"context": {"tags": "t|" * 20_000}, "candidates": [{}] * 200}).status
        == 413
    )
    assert (
        server.ask("/predict", gzip.compress(b" " * 10**7), {"Content-Encoding": "gzip"}).status
        == 413
    )
    nested = {"a" * 20_000: dict.fromkeys(range(1000), 0)}
    assert server.ask("/predict", {"rows": [nested]}).status == 413
    empty = [{"name": f"c{i}", "shape": [200, 0], "datatype": "BOOL"} for i in range(200)]
    assert server.ask("/v2/models/model/infer", {"inputs": empty}).status == 413
    assert server.ask("/health", None, {"X": "x" * 40_000}).status == 431
    for depth in 17, 30_000:
        reply = server.ask(
            "/predict", b'{"rows": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
        )
        assert (reply.status, "nested over 16" in reply.body["error"]) == (400, True)
    assert server.ask("/predict", {"rows": rows}).status == 200


def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(server):
    for headers, status in ({}, 413), ({"Authorization": "", "Connection": "close"}, 401):
        assert server.ask("/predict", b" " * 8_000_000, headers).status == status
    refused = [begun(server, b" ", length=10**6) for _ in range(3)]  # They hold no room.
    assert all(client.recv(99).split()[1] == b"413" for client in refused)
    assert server.ask("/predict", {"rows": []}).status == 200
    for client in refused:
        client.close()


def test_an_offer_of_http_2_is_passed_over(server, rows):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    wanted = server.ask("/predict", {"rows": rows}).body
    with server.connect() as connection:
        for _ in range(2):
            assert server.ask("/predict", {"rows": rows}, offer, connection).body == wanted
            assert server.ask("/health", None, offer, connection).status == 200
    last = offer | {"Connection": "Upgrade, close"}
    assert server.ask("/predict", {"rows": rows}, last).body == wanted


def test_slow_clients_fill_the_queue_only_until_their_time_is_up(server):
    silent = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    slow = [begun(server, b"{", length=99) for _ in range(3)]
    reply = server.ask("/predict", {"rows": []})
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert server.ask("/health").status == 200
    assert [status_of(client) for client in (silent, *slow)] == [408] * 4
    wait_until(lambda: server.ask("/predict", {"rows": []}).status == 200)


def test_sigterm_finishes_the_requests_in_flight_though_the_model_was_written_over(
    shop, rows, tmp_path
):
    model = shutil.copytree(shop / "ranking-0/model", tmp_path / "model")
    with serving(model, key=KEY) as own:
        os.truncate(model / "tensors.safetensors", 0)
        body = json.dumps({"rows": rows}).encode()
        client = begun(own, body[:50], len(body))
        assert own.ask("/health").status == 200
        own.process.terminate()
        threading.Timer(0.5, client.sendall, [body[50:]]).start()
        assert status_of(client) == 200
        assert own.process.wait(30) == 0
