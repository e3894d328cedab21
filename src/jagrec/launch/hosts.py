"""A job on the hosts of a hostfile: each runs jagrec's launcher, started over ssh."""

import os
import random
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from jagrec.machine.libraries import PRELOADED
from jagrec.machine.network import interface_towards
from jagrec.support.errors import InputError, quoted

ALL_HOSTS, THIS_HOST = "JAGREC_HOSTS", "JAGREC_HOST"  # The addresses, and a position among them.
_ADDRESS = re.compile(r"(\w[\w.-]*@)?[\w:][\w.:%-]*", re.ASCII)
_PASSED_ON = ("JAGREC_", "OMP_", "MKL_", "GLOO_", "NCCL_", "NUMBA_", "TORCHINDUCTOR_", "PYTHONPATH")
PORTS = range(20000, 30000)  # Below those that Linux gives to outgoing connections.
_MOST_BYTES = 1 << 20


def read_hostfile(path: Path) -> list[str]:
    """Return the addresses: one a line, perhaps after `user@`. A # starts a comment."""
    from jagrec.support.text import decode  # Not for every command's start.

    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is too large for a hostfile, which has one address a line.")
    found: dict[str, str] = {}
    for number, line in enumerate(decode(content).text.splitlines(), 1):
        if not (address := line.partition("#")[0].strip()):
            continue
        if not _ADDRESS.fullmatch(address) or address.count(":") == 1:
            raise InputError(
                f"{path}, line {number}: {quoted(address)} is not an address. Write one a line, "
                "with nothing else: --nproc sets the ranks, and ~/.ssh/config a port."
            )
        if (name := _name_of(address).lower()) in found:
            raise InputError(
                f"{path}, line {number}: {name} is listed twice. For more ranks, pass --nproc."
            )
        found[name] = address
    if not found:
        raise InputError(f"{path} lists no host. Write one address a line.")
    if len(found) > 1 and (own := [n for n in found if re.fullmatch(r"localhost|127\..*|::1", n)]):
        raise InputError(f"{path}: the other hosts cannot reach {own[0]}. Give its real address.")
    return list(found.values())


def ssh_commands(addresses: Sequence[str], command: Sequence[str]) -> list[list[str]]:
    """Return the command that runs `command` on each host, in this folder and environment."""
    names = [_name_of(address) for address in addresses]
    shared = {
        **{n: v for n, v in os.environ.items() if n.startswith(_PASSED_ON) and n != PRELOADED},
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or names[0],
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(random.SystemRandom().choice(PORTS)),
        ALL_HOSTS: ",".join(names),
    }
    commands = []
    for position, address in enumerate(addresses):
        variables = [f"{n}={v}" for n, v in (shared | {THIS_HOST: str(position)}).items()]
        script = (
            f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *variables, *command])}"
        )
        commands.append(["ssh", "-T", "-o", "BatchMode=yes", address, script])
    return commands


def place_among_hosts() -> tuple[int, list[str]] | None:
    """This host's position in the hostfile, and all addresses. None if there is no hostfile."""
    if THIS_HOST not in os.environ:
        return None
    return int(os.environ[THIS_HOST]), os.environ[ALL_HOSTS].split(",")


def interface_variables(other_host: str) -> dict[str, str]:
    """Name gloo's network interface. By itself it often takes the loopback one."""
    name = os.environ.get("GLOO_SOCKET_IFNAME") or interface_towards(other_host)
    return {"GLOO_SOCKET_IFNAME": name} if name else {}


def _name_of(address: str) -> str:
    return address.rpartition("@")[2]
