#!/usr/bin/env bash
# usage: bench/compile_time.sh [compiler flags]
#
# The CPU time to compile one `forward` call, beside that of one Eigen product. The files take
# turns, and each keeps its best time.
set -euo pipefail
cd "$(dirname "$0")/.."

call='void f(qdelta::Cpu& cpu, const qdelta::Inputs& in, const qdelta::MutableView& out) {
  qdelta::forward(cpu, in, {}, out);
}'
names=(Eigen QDELTA_COMPILED qdelta/cpu.hpp QDELTA_IMPLEMENTATION)
sources=(
  $'#include <Eigen/Dense>\nEigen::MatrixXf f(const Eigen::MatrixXf& a) { return a * a; }'
  $'#define QDELTA_COMPILED\n#include <qdelta/cpu.hpp>\n'"$call"
  $'#include <qdelta/cpu.hpp>\n'"$call"
  $'#define QDELTA_COMPILED\n#define QDELTA_IMPLEMENTATION\n#include <qdelta/cpu.hpp>'
)
read -ra eigen < <(pkg-config --cflags eigen3)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

for ((round = 0; round < ${ROUNDS:-3}; ++round)); do
  for i in "${!names[@]}"; do
    TIMEFORMAT="${names[i]} %U %S"
    { time "${CXX:-g++}" -std=c++20 -O2 -march=native -fopenmp "$@" -Iinclude "${eigen[@]}" \
      -c -xc++ - -o "$work/unit.o" <<<"${sources[i]}" 2>&3; } 3>&2 2>>"$work/times"
  done
done
awk '!($1 in best) || $2 + $3 < best[$1] { best[$1] = $2 + $3 }
  END { for (n in best) printf "%-21s %5.1f s %4.1fx\n", n, best[n], best[n] / best["Eigen"] }' \
  "$work/times" | sort -k2n
