"""Print the pins for `make test-versions`: of newest, python-X.Y, torch-X.Y or oldest."""

import sys
import tomllib
from pathlib import Path


def pins(environment: str) -> list[str]:
    if environment == "newest" or environment.startswith("python-"):
        return []
    if environment.startswith("torch-"):
        return [f"torch=={environment.removeprefix('torch-')}.*"]
    if environment != "oldest":
        raise SystemExit(f"there is no environment '{environment}'. {__doc__}")
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return [line.replace(">=", "==") for group in groups for line in group if ">=" in line]


if __name__ == "__main__":
    print("\n".join(pins(sys.argv[1])))
