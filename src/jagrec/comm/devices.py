"""The device that a rank computes on."""

import os

import torch

from jagrec.support.errors import InputError


def device_for(name: str) -> torch.device:
    """Return the named device, if it works. "cuda" is LOCAL_RANK's GPU, or the current one."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            index = os.environ.get("LOCAL_RANK") or torch.cuda.current_device()
            device = torch.device("cuda", int(index))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"--device {name} cannot be used: {cause}. Try --device cpu.") from None
    return device
