"""This host's network interfaces and ports."""

import socket
import sys

import psutil

LOOPBACK = "127.0.0.1"
Socket = socket.socket


def interface_towards(address: str) -> str | None:
    """The name of the IPv4 interface that leads to `address`, if there is one."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))  # It only picks a route. Nothing is sent.
        except (OSError, UnicodeError):
            return None
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in [a.address for a in found]), None)


def free_port() -> int:
    """A TCP port that nothing on the loopback interface uses now."""
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM) as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def bound_socket(host: str, port: int) -> Socket:
    """A TCP socket that has taken the port, and does not listen yet."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    found = socket.socket(family, proto=socket.IPPROTO_TCP)  # asyncio then sets TCP_NODELAY.
    try:
        if sys.platform != "win32":  # There it would let another program take the port.
            found.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        found.bind((host, port))
    except OSError:
        found.close()
        raise
    return found


def allow_open_files(wanted: int) -> int:
    """Raise this process's limit on files and sockets. Returns how many of `wanted` it allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
