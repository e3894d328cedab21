"""Make the tasks that srun has started the ranks of one job."""

import os
import re

from jagrec.launch import hosts
from jagrec.machine.network import LOOPBACK


def adopt_step() -> None:
    """In one of several tasks of srun, set the variables that torchrun would have set.

    A batch script is no step, and a terminal is in only one task. WORLD_SIZE=1 keeps tasks apart.
    """
    given = os.environ
    size = given.get("SLURM_STEP_NUM_TASKS", "1")
    if "1" in (size, given.get("WORLD_SIZE")) or "RANK" in given or "SLURM_PTY_PORT" in given:
        return
    node, names = int(given["SLURM_NODEID"]), given["SLURM_STEP_NODELIST"]
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])  # 2(x3),1
    tasks = [count for count, repeats in runs for _ in range(int(repeats or 1))]
    first = last = LOOPBACK
    if len(tasks) > 1:  # Names are like login,gpu[08-11,14].
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", names).split(",")[0]
        last = re.sub(r"\[[^]]*?(\d+)]", r"\1", names).split(",")[-1]
    # Steps that share a node need ports of their own.
    step = 101 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])
    given.setdefault("MASTER_PORT", str(hosts.PORTS[step % len(hosts.PORTS)]))
    address = given.setdefault("MASTER_ADDR", first)
    given.update(
        hosts.interface_variables(address if node else last),
        RANK=given["SLURM_PROCID"],
        WORLD_SIZE=size,
        LOCAL_RANK=given["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=tasks[node],
        GROUP_RANK=str(node),
    )
