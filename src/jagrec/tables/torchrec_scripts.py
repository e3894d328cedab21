"""Whether this process runs a script that was written for TorchRec."""

import sys


def is_torchrec_script() -> bool:
    """Whether jagrec.compat stands in for TorchRec, so that what works there has to work."""
    spec = getattr(sys.modules.get("torchrec"), "__spec__", None)
    return spec is not None and spec.origin == "jagrec.compat"
