PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint gate nightly fuzz

demo: .venv/.core
	$(BIN)/embpack quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol --force

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real model, quantized with the defaults, must stay this close to its float self.
gate: build/gate
	$(BIN)/embpack eval $< --methods sqnr --min-sqnr 25 --max-kl 0.007

EMBPACK_DATA ?= ../shared/data
nightly: build/gate
	$(BIN)/embpack eval $< --methods perplexity --text $(EMBPACK_DATA)/wikitext2/wiki.test.raw \
		--max-ppl-increase 2

build/gate: .venv/.core $(shell find src -name '*.py')
	$(BIN)/embpack quantize HuggingFaceTB/SmolLM2-135M -o $@ --force

FUZZ_TRIALS ?= 300
fuzz: .venv/.dev
	cmake -S . -B build/fuzz -DEMBPACK_SANITIZE=ON -DCMAKE_CXX_FLAGS="-O1 -g1" \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	cmake --build build/fuzz --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=2048 FUZZ_TRIALS=$(FUZZ_TRIALS) \
		$(BIN)/python tests/fuzz/sanitized.py build/fuzz --quiet tests/fuzz \
		tests/kernels/test_against_float.py tests/kernels/test_bad_input.py

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: $(SOURCES) | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

# TorchRec asks for FBGEMM's CUDA build; the torchrec extra brings the CPU one in its place.
.venv/.dev: $(SOURCES) | .venv/bin/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchrec
	touch .venv/.core $@
