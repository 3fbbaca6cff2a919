# Short names for the usual CMake commands. See docs/how-to/building.md.
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CUDA ?= 0
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
PYTHON ?= python3
export JOBS PYTHON

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: demo test test-cpp test-python test-wheel wheel bench bench-peers bench-python bench-checker docs install clean

# $(call configure,tests and examples,benchmarks). What is left out is not looked for or fetched.
configure = cmake -S . -B "$(BUILD)" -DQDELTA_CUDA=$(CUDA) -DQDELTA_TESTS=$(1) \
	-DQDELTA_EXAMPLES=$(1) -DQDELTA_BENCHMARKS=$(2) -DQDELTA_PYTHON=OFF $(CMAKE_FLAGS)
build = cmake --build "$(BUILD)" --parallel $(JOBS)

demo:
	$(call configure,OFF,OFF)
	$(build) --target qdelta_cli
	"$(BUILD)/bin/qdelta" demo

test: test-cpp test-python

test-cpp:
	$(call configure,ON,OFF)
	$(build)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure

test-python:
	python/test.sh "$(BUILD)"

test-wheel:
	python/test.sh "$(BUILD)" packaging

wheel:
	python/wheel.sh "$(BUILD)" -C cmake.define.QDELTA_CUDA=$(CUDA)

bench:
	$(call configure,OFF,ON)
	$(build) --target qdelta_bench
	"$(BUILD)/bin/qdelta-bench" $(ARGS)

bench-peers:
	$(call configure,OFF,ON)
	$(build) --target qdelta_c
	"$(PYTHON)" bench/peers/compare.py --build "$(BUILD)" $(ARGS)

bench-python:
	python/test.sh "$(BUILD)" bench $(ARGS)

bench-checker:
	python/test.sh "$(BUILD)" checker $(ARGS)

docs:
	docs/site/build.sh "$(BUILD)"

install:
	$(call configure,OFF,OFF) -DCMAKE_INSTALL_PREFIX="$(PREFIX)"
	$(build)
	cmake --install "$(BUILD)"

clean:
	rm -rf "$(BUILD)"
