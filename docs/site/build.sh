#!/usr/bin/env bash
# usage: docs/site/build.sh BUILD_DIR
#
# Builds the manual into BUILD_DIR/docs/html, with tools that it installs in BUILD_DIR/docs/venv.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "${1:?usage: docs/site/build.sh BUILD_DIR}/docs"
out=$(cd "$1/docs" && pwd)
python=$out/venv/bin/python
cd "$root"
unset PYTHONPATH # Another copy of qdelta there would be read in place of the sources.

if ! cmp -s pyproject.toml "$out/venv/installed.toml"; then
  "${PYTHON:-python3}" -m venv "$out/venv"
  "$python" -m pip install --quiet 'pip>=25.1' # for --group
  "$python" -m pip install --quiet --group docs
  cp pyproject.toml "$out/venv/installed.toml"
fi

# From nothing, so that no page or declaration outlives its source.
rm -rf "$out/html" "$out/doctrees"
"$python" -m sphinx --quiet --fail-on-warning --conf-dir docs/site --doctree-dir "$out/doctrees" \
  docs "$out/html"
echo "The manual is in $out/html/index.html"
