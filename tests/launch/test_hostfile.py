"""`--hostfile`, with a stand-in for ssh that enters a network namespace."""

import json
import os
import shlex
import signal
import time

import pytest

from jagrec.launch.hosts import read_hostfile
from tests import hosts
from tests.commands import finish, jagrec, refusal, start_python
from tests.systems import needs_unix

MAIN = "from jagrec.cli import main; main()"
# As ssh does, it drops the environment and the folder, and passes no signal on.
SSH = """#!/bin/sh
cd /
case $4 in
    {0}) host={2} ;;
    {1}) host={3} ;;
    *) exit 255 ;;
esac
ip netns exec $host env -i PATH="$PATH" HOME="$HOME" sh -c "$5"
"""


def hostfile(folder, text):
    (folder / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "hosts"


def stand_in(folder, names):
    (folder / "ssh").write_text(SSH.format(*hosts.ADDRESSES, *names))
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_may_have_comments_users_and_any_line_ends(tmp_path, encoding):
    text = "# rack 1\r\n a.invalid \r\n\r\nme@10.213.0.2  # spare\rfd00::7"
    found = read_hostfile(hostfile(tmp_path, text.encode(encoding)))
    assert found == ["a.invalid", "me@10.213.0.2", "fd00::7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.invalid\nb.invalid slots=4", "line 2: 'b.invalid slots=4' is not an address"),
        ("a.invalid:22", "is not an address"),
        ("-v", "is not an address"),
        ("a.invalid\nme@A.invalid", "line 2: a.invalid is listed twice"),
        ("# none\n", "lists no host"),
        ("localhost\nb.invalid", "cannot reach localhost"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, text, message):
    assert message in refusal("doctor", "--hostfile", hostfile(tmp_path, text), "--dry-run")


def test_a_dry_run_prints_each_hosts_command_or_each_ranks_place(tmp_path, clicks):
    train = ["train", clicks, "--out", tmp_path / "a run", "--nproc", 2]
    listed = ["--hostfile", hostfile(tmp_path, "me@a.invalid\nb.invalid")]
    commands = map(shlex.split, jagrec(*train, *listed, "--dry-run").out.splitlines())
    for position, (address, command) in enumerate(
        zip(["me@a.invalid", "b.invalid"], commands, strict=True)
    ):
        words = shlex.split(command[-1])
        assert (command[0], command[-2], words[:2]) == ("ssh", address, ["cd", os.getcwd()])
        assert {"MASTER_ADDR=a.invalid", f"JAGREC_HOST={position}"} < set(words)
        assert words[words.index("train") :] == list(map(str, train + listed))
    assert jagrec(*train, "--dry-run").out.count("CPUs") == 2
    assert not (tmp_path / "a run").exists()


@needs_unix("shell")
def test_a_host_that_cannot_be_reached_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in(tmp_path, ["", ""])["PATH"])
    result = jagrec("doctor", "--hostfile", hostfile(tmp_path, "a.invalid"))
    assert (result.status, result.err.count("host a.invalid cannot be reached")) == (1, 1)


@pytest.mark.slow
@pytest.mark.skipif(not hosts.are_possible(), reason="network namespaces need root and iproute2")
def test_two_hosts_train_together_and_ctrl_c_saves(tmp_path, clicks, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    run, listed = tmp_path / "run", hostfile(tmp_path, "\n".join(hosts.ADDRESSES))
    settings = [clicks, "--batch-size", 300, "--patience", 0, "--eval-every", 1]
    settings += ["--checkpoint-every", 10]  # An early stop, before rounding has grown.
    with hosts.two_hosts() as names:
        arguments = ["train", *settings, "--epochs", 10**6, "--out", run, "--hostfile", listed]
        job = start_python(MAIN, *arguments, **stand_in(tmp_path, names), OMP_NUM_THREADS=1)
        while job.poll() is None and not list(run.glob("checkpoints/step-*")):
            time.sleep(0.02)
        job.send_signal(signal.SIGINT)
        stopped = finish(job)
    assert (stopped.status, stopped.err.count("Stopped and saved")) == (130, 1), stopped.err
    assert "over 2 ranks" in stopped.err
    epochs = int(max(run.glob("checkpoints/step-*")).name[5:]) // 9 + 1
    found, expected = (
        json.loads(jagrec("train", *own, "--epochs", epochs, "--json").out)["history"]
        for own in (["--out", run, "--resume"], [*settings, "--out", tmp_path / "alone"])
    )
    assert [r["auc"] for r in found] == pytest.approx([r["auc"] for r in expected], abs=1e-3)
