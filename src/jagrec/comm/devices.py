"""The device that a rank computes on."""

import os

import torch

from jagrec.support.devices import is_gpu, with_index
from jagrec.support.errors import InputError


def device_for(name: str) -> torch.device:
    """Return the named device, if it works. "cuda" is LOCAL_RANK's GPU, or the current one."""
    try:
        device = torch.device(name)
        if is_gpu(device) and device.index is None:
            index = int(os.getenv("LOCAL_RANK") or with_index(device).index)
            if "SLURM_GPUS_PER_TASK" in os.environ:  # Each task then sees only its own.
                index %= max(torch.get_device_module(device).device_count(), 1)
            device = torch.device(device.type, index)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"--device {name} cannot be used: {cause}. Try --device cpu.") from None
    return device
