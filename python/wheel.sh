#!/usr/bin/env bash
# usage: python/wheel.sh BUILD_DIR [pip's arguments]
#
# Builds a manylinux wheel into BUILD_DIR/dist, with tools that it installs in BUILD_DIR/wheel-tools.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:?usage: python/wheel.sh BUILD_DIR [arguments]}"
build=$(cd "$1" && pwd)
shift
tools=$build/wheel-tools
cd "$root"

"${PYTHON:-python3}" -m venv "$tools"
export PATH=$tools/bin:$PATH CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-}
pip install --quiet auditwheel patchelf

rm -f "$build"/wheel/qdelta-*.whl "$build"/dist/qdelta-*.whl
pip wheel . --no-deps --wheel-dir "$build/wheel" -C build-dir="$build/wheel" \
  -C cmake.define.QDELTA_BUNDLE_OPENMP=ON "$@"
auditwheel repair --wheel-dir "$build/dist" "$build"/wheel/qdelta-*.whl
auditwheel show "$build"/dist/qdelta-*.whl
