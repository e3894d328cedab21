"""Stop an action at each of its steps on the file system. For processes of their own: it forks."""

import errno
import itertools
import os
import signal
import sys
import traceback

from jagrec.support.errors import InputError

_TAKE_SPACE = ("os.mkdir", "os.link", "os.symlink", "os.rename", "os.setxattr")
_CHANGE = (*_TAKE_SPACE, "os.remove", "os.rmdir", "os.chmod")


def stopped_at(step, action, how="kill"):
    """Run `action` in a child that is killed, or finds the disk full, from that step on.

    Returns whether it came as far as that.
    """
    if (child := os.fork()) == 0:
        steps, is_hit = itertools.count(), []

        def watch(event, args):
            creates = event == "open" and args[2] & os.O_CREAT
            counts = creates or event in (_CHANGE if how == "kill" else _TAKE_SPACE)
            if counts and next(steps) >= step:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                is_hit.append(True)
                raise OSError(errno.ENOSPC, "full")

        sys.addaudithook(watch)
        try:
            action()
        except BaseException as error:
            if not (isinstance(error, InputError) and "No space left" in str(error)):
                traceback.print_exc()
                os._exit(1)
        os._exit(2 if is_hit else 0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 2, -signal.SIGKILL), f"step {step} failed in another way"
    return status != 0


def visible(folder):
    """What any program reads there, by name, leaving out hidden files."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    shown = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return {path.as_posix(): (folder / path).read_bytes() for path in shown}


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
