import os
import shutil
import site
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["datamodules", "experiments", "heads", "lightning_modules"]


def test_every_package_is_listed_for_the_wheel():
    folders = {path.parent.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"chestlab", *(".".join(["chestlab", *folder.parts]) for folder in folders)}


def run(*words, cwd):
    env = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run([str(word) for word in words], cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, so that no build leaves files in this one."""
    copy = tmp_path_factory.mktemp("source") / "chestlab"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--outdir", source.parent / "dist", source, cwd=source.parent)
    return next(source.parent.glob("dist/*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_no_bare_package(source, wheel):
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    expected = {f"chestlab/{path.relative_to(source)}" for path in files}
    expected |= {f"chestlab/{path.name}" for path in (source / "src/chestlab").iterdir() if path.is_file()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected


def install(requirement, tmp_path):
    """Returns the command `chestlab` of a new environment."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    # The dependencies are borrowed. A folder added this way does not bring its editable chestlab along.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert str(tmp_path) in run(python, "-c", "import chestlab.heads; print(chestlab.heads.__file__)", cwd=tmp_path)
    return tmp_path / "env/bin/chestlab"


@pytest.mark.slow
def test_an_install_from_git_has_the_files_of_the_wheel(source, wheel, tmp_path):
    assert "predict" in run(install(f"git+file://{source}", tmp_path), "--help", cwd=tmp_path)
    installed = next(tmp_path.glob("env/lib/*/site-packages"))
    assert [name for name in zipfile.ZipFile(wheel).namelist() if not (installed / name).is_file()] == []


@pytest.mark.slow
def test_an_installed_wheel_runs_demo_predict_and_export(wheel, tmp_path):
    command = install(wheel, tmp_path)
    run(command, "demo", cwd=tmp_path)
    run(command, "predict", "runs/demo/tsrnet", "runs/demo/phantoms/ct", "--out", "p.csv", cwd=tmp_path)
    run(command, "export", "runs/demo/tsrnet", "--out", "m.onnx", cwd=tmp_path)
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 401
    assert (tmp_path / "m.onnx").stat().st_size > 100_000
