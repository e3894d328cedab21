"""Whether this process runs a script that was written for TorchRec."""

import sys


def is_torchrec_script() -> bool:
    """Such a script may do what works in TorchRec, even if jagrec would otherwise refuse it."""
    spec = getattr(sys.modules.get("torchrec"), "__spec__", None)
    return spec is not None and spec.origin == "jagrec.compat"
