#!/usr/bin/env bash
# usage: python/test.sh BUILD_DIR [test|lint|packaging|commands|bench|checker] [arguments]
#
#   test       builds the extension in BUILD_DIR, beside the rest, and runs pytest
#   lint       ruff and mypy
#   packaging  installs a wheel, an sdist and a git URL in fresh environments; slow
#   commands   runs the manual's shell commands, which reconfigure BUILD_DIR
#   bench      the benchmarks in bench/python
#   checker    measures the checker on right kernels and on mutants
#
# The tools come from the environment in QDELTA_VENV, which is used as it is. Without that,
# BUILD_DIR/venv is made from PYTHON (python3) and filled on first use.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:?usage: python/test.sh BUILD_DIR [TASK] [arguments]}"
build=$(cd "$1" && pwd)
task=${2:-test}
shift $(($# < 2 ? $# : 2))
venv=${QDELTA_VENV:-$build/venv}
python=$venv/bin/python
cd "$root"

make_venv() {
  local base=${PYTHON:-python3}
  local probe='import ensurepip, os, sysconfig, tomllib
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")'
  if ! "$base" -c "$probe" 2>/dev/null; then
    echo "SKIPPED: the Python package needs Python 3.11 or later, with venv and its headers." >&2
    echo "Name such an interpreter in PYTHON." >&2
    exit 0
  fi
  if [[ ! -x $python ]] || ! cmp -s pyproject.toml "$venv/installed.toml"; then
    "$base" -m venv "$venv"
    "$python" -m pip install --quiet 'pip>=25.1' # for --group
    "$python" -m pip install --quiet --no-compile --group dev
    cp pyproject.toml "$venv/installed.toml"
  fi
}

build_extension() {
  # Python is looked for again if the build folder was configured for another.
  local forget=()
  grep -qsx "Python_EXECUTABLE:[A-Z]*=$python" "$build/CMakeCache.txt" ||
    forget=(-U '*Python_*' -U 'nanobind_DIR')
  cmake -S . -B "$build" "${forget[@]}" -DQDELTA_PYTHON=ON -DPython_EXECUTABLE="$python" >/dev/null
  cmake --build "$build" --target qdelta_python --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}"
  export PYTHONPATH=$build/python
}

[[ -n ${QDELTA_VENV:-} ]] || make_venv

case $task in
  test)
    build_extension
    # Calls in the tests are small, and idle threads that spin would starve the other processes.
    OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive} "$python" -m pytest "$@"
    ;;
  lint)
    "$python" -m ruff format --check .
    "$python" -m ruff check .
    "$python" -m mypy --cache-dir "$build/mypy" "$@"
    ;;
  packaging)
    "$python" -m pytest python/packaging/test_install.py "$@"
    ;;
  commands)
    build_extension
    QDELTA_BUILD=$build "$python" -m pytest python/packaging/test_commands.py "$@"
    ;;
  bench)
    build_extension
    "$python" bench/python/run.py "$@"
    ;;
  checker)
    build_extension
    "$python" bench/checker/measure.py "$@"
    ;;
  *)
    echo "python/test.sh: expected test, lint, packaging, commands, bench or checker, got $task" >&2
    exit 2
    ;;
esac
