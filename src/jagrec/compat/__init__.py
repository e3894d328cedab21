"""Run code that was written for TorchRec on jagrec. docs/migration.md lists what differs."""

from jagrec.compat.importer import install

__all__ = ["install"]
