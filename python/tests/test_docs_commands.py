"""The manual's shell commands work, and no block of C, C++ or CMake is left without a test."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import qdelta
from qdelta import memory

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
PROGRAM = Path(qdelta.__file__).parents[2] / "bin" / "qdelta"


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def commands(start):
    """The words of each command that starts in this way."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    found = [shlex.split(line, comments=True) for line in re.findall(rf"^{start}.*", text, re.M)]
    return pytest.mark.parametrize("words", found, ids=" ".join)


@commands("(?:build/bin/)?qdelta ")
def test_a_command_of_the_program_runs(words, tmp_path):
    if not PROGRAM.exists():
        pytest.skip("the program is not built beside the extension")
    random = np.random.default_rng(0)
    case = {name: random.uniform(-0.5, 0.5, (1, 20, 2, 4)) for name in "qkv"}
    case |= {"g": -random.random((1, 20, 2)), "beta": random.random((1, 20, 2))}
    out, _ = qdelta.forward(**case)
    for name in ("CASE", "my_kernel.safetensors"):
        save_file(case | {"o": out}, tmp_path / name)

    done = subprocess.run([PROGRAM, *words[1:]], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout or (tmp_path / "OUT").stat().st_size


def test_the_transcript_of_explain_is_what_it_prints():
    if not PROGRAM.exists():
        pytest.skip("the program is not built beside the extension")
    [transcript] = blocks(ROOT / "docs/reference/command-line.md", "console")
    command, *lines = transcript.splitlines()
    printed = subprocess.check_output([PROGRAM, *command.split()[2:]], cwd=ROOT, text=True)
    on_any_processor = [line for line in lines if not re.search("threads|bytes", line)]
    assert set(on_any_processor) <= set(printed.splitlines())


def test_the_transcript_of_check_is_what_it_prints(tmp_path):
    recording = Path(os.getenv("QDELTA_EXTRA_CASES", ""), "wrong/authors-qdelta-bf16.safetensors")
    if not PROGRAM.exists() or not recording.exists():
        pytest.skip("it needs the program, and the recording in QDELTA_EXTRA_CASES")
    [transcript] = blocks(ROOT / "docs/how-to/checker.md", "console")
    command, *lines = transcript.splitlines()
    words = command.split()[2:]
    (tmp_path / words[-1]).write_bytes(recording.read_bytes())
    done = subprocess.run([PROGRAM, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert [line for line in lines if line.removesuffix(" ...") not in done.stdout] == []


@commands("make ")
def test_make_has_the_target(words):
    done = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@commands("(?:cmake|pip|python|.ci/run)")
def test_a_command_names_only_files_options_and_extras_that_exist(words):
    """python/packaging/test_commands.py runs those of them that need no GPU."""
    line = " ".join(words)
    files = re.findall(r"(?<= )(?:bench|docs|examples|python)/\S+", f" {line}")
    options = re.findall(r"QDELTA_\w+", line)
    extras = re.findall(r"\w+", "".join(re.findall(r"\.\[.*\]", line)))
    declared = (ROOT / "cmake/options.cmake").read_text("utf-8")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert [file for file in files if not (ROOT / file).exists()] == []
    assert [option for option in options if f"({option} " not in declared] == []
    assert set(extras) <= set(project["optional-dependencies"])


def test_the_json_is_a_list_of_templates():
    [text] = [block for page in PAGES for block in blocks(page, "json")]
    [template] = [memory.Template(**fields) for fields in json.loads(text)]
    assert "sky blue" in template.values


def test_every_block_of_c_or_cpp_is_included_by_a_test():
    """cmake/docs_blocks.cmake writes these files."""
    sources = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/*/*.c*"))
    included = set(re.findall(r'#include "blocks/(.*)\.inc"', sources))
    counts = {page.stem: len(blocks(page, "c|cpp")) for page in PAGES}
    assert counts.pop("README") == 1  # a whole program, which tests/packaging builds
    assert included == {f"{name}_{n + 1}" for name, count in counts.items() for n in range(count)}


def test_every_line_of_cmake_is_in_the_project_that_the_packaging_tests_build():
    project = (ROOT / "tests/packaging/consumer/CMakeLists.txt").read_text("utf-8")
    for ours, theirs in [("${QDELTA} qdelta", "path/to/qdelta"), ("${QDELTA}", "<url>")]:
        project = project.replace(ours, theirs)
    project = project.replace("consumer", "app")
    text = "".join(block for page in PAGES for block in blocks(page, "cmake"))
    lines = re.findall(r"^\w+\(.*?\)", text, re.M)
    assert lines
    assert [line for line in lines if line not in project] == []
