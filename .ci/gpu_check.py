"""Check jagrec on a GPU machine that has only PyTorch and Triton, and no network.

    gather  On a machine with a network: put the missing wheels, and some real rows, into the kit.
    run     On the GPU machine: run the parts in turn, and write each result as it comes.

It uses only the standard library, and changes nothing in the machine's Python.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
PART_SECONDS = 460
# The most telling come first, in case the machine is lent for only a few minutes.
PARTS = ("kernels", "features", "nccl", "train", "bandwidth", "dlrm", "shapes")


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [line for line in project["dependencies"] if not line.startswith("torch")]
    return [*needed, "pytest", "pytest-xdist"]


def gather(python: str, machine: str, installed: Path | None, rows: Path | None) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(17, 29)]
    platforms = [f"--platform={tag}" for tag in (*tags, f"manylinux2014_{machine}")]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--python-version={python}", *platforms, f"--dest={KIT}"]
    subprocess.run([*download, "pip", *requirements()], check=True)
    present = re.findall(r"(?m)^[\w.-]+", installed.read_text()) if installed else []
    present = {re.sub(r"[-.]", "_", name).lower() for name in present} - {"pip"}
    for wheel in KIT.glob("*.whl"):
        if wheel.name.partition("-")[0].lower() in present:
            wheel.unlink()
    if rows is not None:
        shutil.copy(rows, KIT / "rows")
    print(f"{KIT.name} has {sum(file.stat().st_size for file in KIT.iterdir()) / 1e6:.0f} MB.")


def install_missing(target: str) -> None:
    if (wheel := next(KIT.glob("pip-*.whl"), None)) is None:
        return
    pip = [sys.executable, str(wheel / "pip"), "install", "--quiet", "--no-index"]
    pip += ["--break-system-packages", "--root-user-action=ignore"]  # It writes only to `target`.
    resolve = [*pip, f"--find-links={KIT}", "--dry-run", "--report=-", *requirements()]
    report = json.loads(subprocess.run(resolve, stdout=subprocess.PIPE, check=True).stdout)
    if wheels := [entry["download_info"]["url"] for entry in report["install"]]:
        subprocess.run(
            [*pip, "--no-deps", "--no-compile", f"--target={target}", *wheels], check=True
        )


def command_of(part: str, device: str, scratch: str) -> list[str]:
    workers = max(min(8, (os.cpu_count() or 1) // 2), 1)
    pytest = ["pytest", "-q", "--tb=short", f"--numprocesses={workers}"]
    bench = ["jagrec", "bench", "embeddings", f"--device={device}", "--rounds=3", "--json"]
    rows = [str(KIT / "rows")] if (KIT / "rows").exists() else []
    kernels = "tests/gpu/test_triton.py", "tests/modules/test_contract.py"
    return {
        "kernels": [
            *pytest,
            "-k",
            "triton and not compiles",
            *kernels,
            "tests/optim/test_formulas.py",
        ],
        "features": [
            *pytest,
            *(f"tests/gpu/test_{n}.py" for n in ("like_the_cpu", "graphs", "syncs")),
        ],
        "nccl": [*pytest, "tests/gpu/test_nccl.py"],
        "train": ["jagrec", "train", *rows, f"--device={device}", f"--out={scratch}/run", "--json"],
        "bandwidth": [*bench, "--suite=bandwidth", "--no-plain"],
        "dlrm": [*bench, "--suite=dlrm", *(["--only=128"] if device == "cpu" else [])],
        "shapes": [*bench, "--suite=shapes", "--no-plain"],
    }[part]


def run_part(command: list[str], log: Path, environment: dict[str, str]) -> str:
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "failed" if process.wait(PART_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(parts: list[str], device: str, results: Path) -> bool:
    import torch
    import triton

    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("there is no GPU. To rehearse on the CPU, pass --device cpu.")
    summary = {
        "device": "a CPU" if device == "cpu" else torch.cuda.get_device_name(),
        "versions": f"Python {sys.version.split()[0]}, torch {torch.__version__}, "
        f"Triton {triton.__version__}",
        "rows": "real" if (KIT / "rows").exists() else "generated",
    }
    print(*summary.values(), sep="; ", flush=True)
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        install_missing(f"{scratch}/site")
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "JAGREC_CACHE_DIR": f"{scratch}/cache"}
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), f"{scratch}/site"])
        for part in parts:
            started, log = time.monotonic(), results / f"{part}.log"
            own = {"JAGREC_TEST_DEVICE": "pretend"} if (device, part) == ("cpu", "features") else {}
            outcome = run_part(command_of(part, device, scratch), log, environment | own)
            summary[part] = f"{outcome} in {time.monotonic() - started:.0f} s"
            (results / "summary.json").write_text(json.dumps(summary, indent=1))
            print(f"{part}: {summary[part]}", flush=True)
            if outcome != "passed":
                print(log.read_text()[-3000:], flush=True)
    return all(summary[part].startswith("passed") for part in parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["gather", "run"])
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--machine", default="x86_64")
    parser.add_argument("--installed", type=Path, help="That machine's `pip freeze`.")
    parser.add_argument("--rows", type=Path, help="A click log to train on.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-results")
    given = parser.parse_args()
    if given.action == "gather":
        gather(given.python, given.machine, given.installed, given.rows)
    else:
        sys.exit(not run(given.parts, given.device, given.results))
