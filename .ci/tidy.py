"""Runs clang-tidy on every C and C++ file of a configured build folder.

Most of its time goes on Eigen, Catch2 and the standard library, once for each unit. So the files of
one folder that share their flags are linted as one unit.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OURS = f"^{re.escape(str(ROOT))}/(bench|examples|include|python|src|tests)/"


class Group(NamedTuple):
    folder: str
    suffix: str
    flags: tuple[str, ...]


def files_of(source: Path) -> list[Path]:
    """The source itself, or the files that a unit of CMake's unity build joins."""
    if source.parent.name != "Unity":
        return [source]
    return [Path(name) for name in re.findall('#include "(.*)"', source.read_text())]


def group_sources(build: Path) -> dict[Group, list[Path]]:
    groups: dict[Group, list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        words = shlex.split(entry["command"])
        output = Path(entry["directory"], words[words.index("-o") + 1]).relative_to(build)
        folder = str(output).partition("/CMakeFiles/")[0]
        is_ours = re.match(OURS, str(source)) or source.parent.name == "Unity"
        if source.suffix == ".cu" or not is_ours or folder.startswith("_deps"):
            continue
        flags = [w for w in words[1 : words.index("-o")] if not re.match("-O|-g|-f.*sanitize", w)]
        group = groups[Group(folder, ".c" if source.suffix == ".c" else ".cpp", tuple(flags))]
        group += [file for file in files_of(source) if file not in group]  # targets may share one
    return groups


def unit_text(sources: list[Path]) -> str:
    """Whole programs go each in a namespace of its own, after all the headers that they include."""
    texts = [source.read_text() for source in sources]
    if sum("\nint main(" in text for text in texts) < 2:
        return "".join(f'#include "{source}"\n' for source in sources)
    headers = [line for text in texts for line in re.findall(r"^#include .*\n", text, re.MULTILINE)]
    programs = [f'namespace {s.stem}_program {{\n#include "{s}"\n}}\n' for s in sources]
    return "".join(headers + programs)


def lint(unit: Path, group: Group, sources: list[Path]) -> bool:
    unit.write_text(unit_text(sources))
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    command += [f"--header-filter={OURS}", str(unit), "--", *group.flags]
    command += [f"-iquote{sources[0].parent}", "-w"]
    start = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report = done.stdout + done.stderr if done.returncode else ""
    print(f"{report}{group.folder}: {time.monotonic() - start:.0f} s", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folders", nargs="*", help="only these, such as src/cli or tests")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_intermixed_args()
    build = options.build.resolve()
    (build / "tidy").mkdir(exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [
            pool.submit(lint, build / "tidy" / f"{index}{group.suffix}", group, sources)
            for index, (group, sources) in enumerate(group_sources(build).items())
            if any(Path(group.folder).is_relative_to(folder) for folder in options.folders or [""])
        ]
    return 0 if runs and all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
