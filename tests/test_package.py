import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

import jagrec
from tests import ranks
from tests.commands import ROOT, python
from tests.systems import needs_unix

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = ["getting-started", "tutorial-own-model", "tutorial-training-loop"]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def test_every_public_name_loads_and_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in jagrec.__all__:
        assert getattr(jagrec, name).__name__ == name
        assert f"`{name}" in manual
    assert sorted(jagrec.__all__) == sorted(n for m in jagrec._NAMES_BY_MODULE.values() for n in m)


def test_the_settings_page_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert page == (ROOT / "docs/settings.md").read_text(), "run: python docs/settings.py"


def test_help_does_not_import_torch():
    code = """
        import sys, jagrec
        from tests.commands import jagrec

        for command in "", "train", "predict", "plan", "doctor", "data inspect", "bench sharding":
            assert "Usage: jagrec" in jagrec(*command.split(), "--help").out
        print({"torch", "numba", "pyarrow"} & set(sys.modules))
    """
    assert python(code).out.strip() == "set()"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_links_lead_somewhere_and_its_python_runs(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    if page.stem not in (*TUTORIALS, "tutorial-retrieval", "updates"):
        _run_samples(page)


def _run_samples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)


@needs_unix("shell")
@pytest.mark.extended
@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_runs_and_prints_what_it_says(name, real_data, tmp_path, monkeypatch, capfd):
    (tmp_path / "ml-latest-small").symlink_to(real_data / "ml-latest-small")
    monkeypatch.chdir(tmp_path)
    page = ROOT / f"docs/{name}.md"
    for script in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        command = f'jagrec() {{ "$0" -m jagrec "$@"; }}\n{script}'
        subprocess.run(["sh", "-ec", command, sys.executable], check=True)
    _run_samples(page)
    said, printed = (
        [float(auc) for auc in re.findall(r"(?i)AUC\b\D{1,24}(0\.\d+)", text)]
        for text in (page.read_text(), capfd.readouterr().out)
    )
    assert said
    assert printed == pytest.approx(said, abs=0.01)


@pytest.mark.parametrize(
    ("notebook", "printed"),
    [("id-maps", "mpzch: 700 ids in 700 rows"), ("introduction", "quantized: AUC 1.00")],
)
def test_a_notebook_runs(notebook, printed, capsys):
    names = {}
    for cell in json.loads((ROOT / f"docs/{notebook}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert printed in capsys.readouterr().out


@pytest.mark.extended
def test_the_manual_builds_with_every_page_and_every_public_name(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    reference = (tmp_path / "api.html").read_text()
    assert [name for name in jagrec.__all__ if f'id="jagrec.{name}"' not in reference] == []
    contents = (ROOT / "mkdocs.yml").read_text()
    assert all(f"- {page.name}" in contents for page in ROOT.glob("docs/*.md"))


def test_the_sharding_sample_runs_on_two_ranks():
    ranks.run(2, _run_samples, ROOT / "docs/sharding.md")


@needs_unix("layout of an installation")
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.extended
def test_installed_elsewhere_it_trains_in_an_empty_folder(tmp_path, source):
    """Dependencies come from this environment, so that nothing is downloaded."""
    project, site, empty = tmp_path / "project", tmp_path / "site", tmp_path / "empty"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (target,) = project.glob("dist/jagrec-*-py3-none-any.whl")
        wanted = {
            "jagrec/py.typed",
            *(f"jagrec/server/page.{end}" for end in ("html", "css", "js")),
        }
        assert wanted <= set(zipfile.ZipFile(target).namelist())
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in ["init"], ["add", "."], [*identity, "commit", "-m", "test"]:
            run("git", *command, cwd=project)
        target = f"git+{project.as_uri()}"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, target)
    empty.mkdir()
    environment = {"PYTHONPATH": str(site), "HOME": str(tmp_path)}
    if source == "git":  # The same files as the wheel's.
        files = [
            {p.relative_to(at) for p in at.glob("jagrec/**/*.py")} for at in (site, ROOT / "src")
        ]
        assert files[0] == files[1]
        assert b"jagrec" in run(site / "bin/jagrec", "--version", env=environment).stdout
        return
    kernels = "jagrec/support/jit/__pycache__/kernels"
    shutil.copytree(ROOT / "src" / kernels, site / kernels, ignore=shutil.ignore_patterns("hash*"))
    (empty / "small.yaml").write_text("generated_rows: 2000")
    train = ["train", "--out", "run", "--config", "small.yaml", "--id-map", "hash", "--epochs", 1]
    run(site / "bin/jagrec", *train, cwd=empty, env=environment)
    assert json.loads((empty / "run/metrics.json").read_text())["kernel_backend"] == "numba"
    assert list(site.rglob("hash_*.o")), "the installed copy is the one that ran"


def _follow(name, real_data, folder, monkeypatch):
    (folder / "online-retail").symlink_to(real_data / "online-retail")
    monkeypatch.chdir(folder)
    page, names = (ROOT / f"docs/{name}.md").read_text(), {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            command = f'jagrec() {{ "$0" -m jagrec "$@"; }}\n{code}'
            subprocess.run(["sh", "-ec", command, sys.executable], check=True)
    return page


@needs_unix("shell")
@pytest.mark.slow
def test_the_daily_job_runs_and_its_deltas_give_the_last_model(real_data, tmp_path, monkeypatch):
    _follow("updates", real_data, tmp_path, monkeypatch)
    last = jagrec.Predictor.load("live/base").recommend()
    command = "export", "runs/2011-12-09", "--dtype", "int8", "--out", "whole"
    run(sys.executable, "-m", "jagrec", *command)
    assert last.equals(jagrec.Predictor.load("whole").recommend())


@needs_unix("shell")
@pytest.mark.slow
def test_the_retrieval_tutorial_runs_and_prints_what_it_says(
    real_data, tmp_path, monkeypatch, capfd
):
    page = _follow("tutorial-retrieval", real_data, tmp_path, monkeypatch)
    printed = re.findall(
        r"(?m)^(?:. NDCG@10|. Baseline)\D*(?:10 )?\D*(0\.\d+)", capfd.readouterr().out
    )
    said = re.findall(r"\| (0\.\d+) \|", page)
    assert list(map(float, printed[-5:])) == pytest.approx(list(map(float, said)), abs=0.01)
