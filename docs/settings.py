"""Write settings.md from the declarations of the settings: python docs/settings.py"""

from collections import defaultdict
from pathlib import Path

from jagrec.support.settings import describe
from jagrec.training.config import TrainConfig

INTRODUCTION = """# Settings

A setting has one name: a key in the YAML file of `--config`, a keyword of `jagrec.train` and
`TrainConfig`, and with dashes a flag of `jagrec train`, as in `--embedding-dim 32`. A list is
`[256, 64]` in YAML and Python, and `256,64` in a flag. A switch such as `--compile` is turned off
by `--no-compile`. The flag of `from_run` is `--from`.
"""


def page() -> str:
    rows = defaultdict(list)
    for spec in describe(TrainConfig).values():
        if spec.help:
            value = "true|false" if spec.is_switch else spec.metavar
            default = "false" if spec.default == "False" else spec.default
            cells = f"`{spec.name}`", value.replace("|", " or "), default, spec.help
            line = " | ".join(cell.replace("|", "\\|").replace("*", "\\*") for cell in cells)
            rows[spec.subject].append(f"| {line} |\n")
    header = "| Setting | Value | Default | Meaning |\n|---|---|---|---|\n"
    tables = (f"\n## {subject}\n\n{header}{''.join(lines)}" for subject, lines in rows.items())
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
