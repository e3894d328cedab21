"""Two hosts, as network namespaces with a link between them. It needs root and iproute2.

To run a command on them, with a rank each and 5 ms each way (which needs vde2's wirefilter):

    python -m tests.hosts 5 bench sharding --suite pipeline
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time

ADDRESSES = ("10.213.0.1", "10.213.0.2")  # They exist only inside the two namespaces.


def are_possible():
    if not shutil.which("ip") or os.geteuid() != 0:
        return False
    probe = subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False)
    return probe.returncode == 0


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_hosts(delay_ms=0):
    """Yields the names of the namespaces. In each, the link is the interface `wire`."""
    hosts = [f"jagrec-{os.getpid()}-{name}" for name in ("a", "b", "between")]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host)
            stack.callback(_ip, "netns", "delete", host)
        if delay_ms:
            _lay_slow_wire(stack, hosts, delay_ms)
        else:
            ends = ["wire", "netns", hosts[0]], ["name", "wire", "netns", hosts[1]]
            _ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host, address in zip(hosts, ADDRESSES, strict=False):
            _ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
            for interface in "lo", "wire":
                _ip("-n", host, "link", "set", interface, "up")
        yield hosts[:2]


def _lay_slow_wire(stack, hosts, delay_ms):
    if not shutil.which("wirefilter"):
        raise SystemExit("a link with a delay needs vde2.")

    def start(*command):
        process = stack.enter_context(
            subprocess.Popen(
                ["ip", "netns", "exec", hosts[2], *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
        )
        stack.callback(process.kill)
        time.sleep(1)

    switch = stack.enter_context(tempfile.TemporaryDirectory()) + "/switch"
    for tap in "tap0", "tap1":
        _ip("-n", hosts[2], "tuntap", "add", tap, "mode", "tap")
    start("vde_switch", "--hub", "--tap", "tap0", "--sock", switch)
    start("wirefilter", "-v", f"{switch}:tap://tap1", "-d", str(delay_ms))
    for tap, host in zip(("tap0", "tap1"), hosts, strict=False):
        _ip("-n", hosts[2], "link", "set", tap, "netns", host)
        _ip("-n", host, "link", "set", tap, "name", "wire")


def start_on(hosts, per_host, *arguments, **options):
    """Start `jagrec ARGUMENTS` under torchrun on each host."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    torchrun += ["--nproc-per-node", str(per_host), "--master-addr", ADDRESSES[0]]
    return [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *torchrun, "--node-rank", str(number), "-m", "jagrec"]
            + [str(argument) for argument in arguments],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
            **options,
        )
        for number, host in enumerate(hosts)
    ]


if __name__ == "__main__":
    with two_hosts(float(sys.argv[1])) as names:
        sys.exit(max(agent.wait() for agent in start_on(names, 1, *sys.argv[2:])))
