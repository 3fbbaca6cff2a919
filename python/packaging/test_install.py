"""The three ways to install, each into a fresh environment. Each compiles the extension."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _no_other_copy(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def build(kind, folder):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", ROOT, cwd=folder)
    (product,) = (folder / "dist").iterdir()
    return product


def install_and_use(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", requirement, cwd=folder)
    installed = run(python, "-m", "pip", "list", "--format=freeze", cwd=folder).split()
    assert {line.split("==")[0] for line in installed} - {"pip", "setuptools"} == {
        "numpy",
        "qdelta",
    }
    for name in ("prompt_and_decode.py", "check_a_kernel.py"):
        shutil.copy(ROOT / "examples" / "python" / name, folder)
        assert "agree" in run(python, name, cwd=folder)


def test_wheel(tmp_path):
    wheel = build("wheel", tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"qdelta/py.typed", "qdelta/_native.pyi"} <= set(names)
    assert all(name.startswith("qdelta") for name in names)
    install_and_use(wheel, tmp_path)


def test_sdist(tmp_path):
    install_and_use(build("sdist", tmp_path), tmp_path)


def test_git_url(tmp_path):
    install_and_use(f"git+{ROOT.as_uri()}", tmp_path)
