import http.server
import io
import json
import threading
import zipfile

import pytest

from tests.commands import jagrec, refusal

RATINGS = "".join(f"{i % 3}::{i % 4}::{1 + i % 5}::{10**9 + i}\n" for i in range(30))


def archive(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name, content in files.items():
            file.writestr(name, content)
    return data.getvalue()


GOOD = archive({"ml/ratings.dat": RATINGS, "ml/movies.dat": "1::A::Drama\n", "../README": "Terms"})
SERVED = {
    "/ml-1m.zip": GOOD,
    "/ml-10m.zip": GOOD,  # Cut short.
    "/ml-20m.zip": GOOD.replace(b"::Drama", b"::Trama"),
    "/ml-25m.zip": b"<html>Please sign in</html>",
    "/ml-32m.zip": archive({"other.txt": ""}),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in SERVED:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(SERVED[self.path]))
        self.end_headers()
        self.wfile.write(SERVED[self.path][: 99 if "10m" in self.path else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_set_is_unpacked_with_its_terms_shown_and_can_be_read(tmp_path, url):
    command = ["data", "download", "ml-1m", "--url", url, "--out", tmp_path / "ml"]
    result = jagrec(*command, "--json")
    assert "Commercial use needs GroupLens's permission" in result.err
    assert json.loads(result.out)["files"] == ["README", "movies.dat", "ratings.dat"]
    assert [path.name for path in tmp_path.iterdir()] == ["ml"]
    assert (tmp_path / "ml/ratings.dat").read_text() == RATINGS
    assert "genres" in jagrec("data", "inspect", tmp_path / "ml").out
    assert "already exists" in refusal(*command)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ml-100k", "cannot be fetched: 404"),
        ("ml-10m", "ml-10m.zip "),  # Only urllib3 2 notices before the archive is opened.
        ("ml-20m", "Bad CRC-32"),
        ("ml-25m", "is not a whole zip archive"),
        ("ml-32m", "is not a MovieLens set"),
        ("ml1m", "Did you mean 'ml-1m'?"),
        ("criteo", "https://ailab.criteo.com"),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(tmp_path, url, name, message):
    assert message in refusal("data", "download", name, "--url", url, "--out", tmp_path / "ml")
    assert not list(tmp_path.iterdir())
