PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# Python compiles a module when it is first imported, and most of these never are.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
TEST_OPTIONS := --quiet --numprocesses auto --maxprocesses 4 --dist loadfile
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
export PATH := $(BIN):$(PATH)
# With this set, each process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: families demo test pytest lint latest gate gate-table gate-recipe nightly fuzz arm sanitized

# From a hub name to a folder for ONNX Runtime and browsers, which is run and measured there.
demo: .venv/.demo
	$(BIN)/embpack quantize sentence-transformers/all-MiniLM-L6-v2 --target onnx --export web --force

test: lint pytest

pytest: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(TEST_OPTIONS)

# Without the pins. FBGEMM loads beside one release of torch only, so its tests skip.
latest:
	$(PYTHON) -m venv --clear build/latest
	build/latest/bin/pip install --quiet --no-compile --editable '.[dev]'
	build/latest/bin/pip uninstall --quiet --yes fbgemm-gpu-cpu
	build/latest/bin/pip list | grep -E '^(torch|transformers|sentence-transformers|peft) '
	OMP_NUM_THREADS=1 build/latest/bin/pytest $(TEST_OPTIONS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real models must stay this close to their float selves: by default, and under a recipe.
gate: gate-table gate-recipe

gate-table: build/gate
	$(BIN)/embpack eval $< --methods sqnr --min-sqnr 25 --max-kl 0.007

gate-recipe: .venv/.dev
	$(BIN)/embpack quantize sentence-transformers/all-MiniLM-L6-v2 --ptq w4 -o build/recipe --force
	$(BIN)/embpack eval build/recipe --methods similarity --min-cosine 0.98

# Exported ONNX folders in the stock loaders, which are installed apart from embpack.
.PHONY: loaders loaders-quick
LOADERS := build/loaders
LOADERS_PIP := $(LOADERS)/python/bin/pip install --quiet --no-compile
loaders: .venv/.dev $(LOADERS)/.optimum $(LOADERS)/.node $(LOADERS)/lavapipe \
		$(addprefix $(LOADERS)/onnxruntime-,1.20 1.22 1.23 1.26 1.27)
	$(BIN)/pytest --quiet tests/loaders/stock.py

# Those that need neither a second torch nor a browser, with one encoder and one language model.
loaders-quick: .venv/.dev $(LOADERS)/.genai $(LOADERS)/.node $(LOADERS)/onnxruntime-1.20
	$(BIN)/pytest --quiet tests/loaders/stock.py \
		-k "node-sentence or node-llama or genai-llama or ((oldest or printed) and sentence)"

$(LOADERS)/.genai: tests/loaders/requirements.txt
	$(PYTHON) -m venv $(LOADERS)/python
	$(LOADERS_PIP) --constraint $< onnxruntime-genai
	touch $@

$(LOADERS)/.optimum: tests/loaders/requirements.txt $(LOADERS)/.genai
	$(LOADERS_PIP) --requirement $<
	touch $@

$(LOADERS)/onnxruntime-%: | $(LOADERS)/.genai
	$(LOADERS_PIP) --no-deps --target $@ onnxruntime==$*.0

$(LOADERS)/lavapipe:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ -c conda-forge mesa-lavapipe

# The scripts would only fetch CUDA's libraries.
$(LOADERS)/.node: tests/loaders/package.json
	mkdir -p $(LOADERS) && cp $< $(LOADERS)
	npm install --prefix $(LOADERS) --ignore-scripts --no-audit --no-fund --silent
	touch $@

EMBPACK_DATA ?= ../shared/data
nightly: build/gate
	$(BIN)/embpack eval $< --methods perplexity --text $(EMBPACK_DATA)/wikitext2/wiki.test.raw \
		--max-ppl-increase 2

build/gate: .venv/.demo $(shell find src -name '*.py')
	$(BIN)/embpack quantize HuggingFaceTB/SmolLM2-135M -o $@ --force

# Every family through every step. It takes hours, and rewrites the table in docs/families.md.
families: .venv/.dev
	rm -f build/families.json
	$(BIN)/python tests/families/sweep.py --write
	EMBPACK_EVERY_TARGET=1 $(BIN)/pytest tests/integrations/transformers/test_blocks.py
	EMBPACK_EVERY_TARGET=1 $(BIN)/pytest tests/targets/test_planted_faults.py tests/targets/local

FUZZ_TRIALS ?= 300
FUZZ_TESTS ?= tests/fuzz tests/kernels/test_against_float.py tests/kernels/test_bad_input.py
fuzz: .venv/.dev sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=2048 FUZZ_TRIALS=$(FUZZ_TRIALS) \
		$(BIN)/python tests/fuzz/sanitized.py build/fuzz --quiet $(FUZZ_TESTS)

# These two builds of the core need no torch, so they can run while it is installed.
sanitized: .venv/.tools
	cmake -S . -B build/fuzz -DEMBPACK_SANITIZE=ON -DCMAKE_CXX_FLAGS="-O0 -g1 -DINLINE=inline" \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	+cmake --build build/fuzz

arm:
	cmake -S . -B build/aarch64 -DEMBPACK_DRIVER=ON -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	+cmake --build build/aarch64

# The tests of GGUF files run them in llama.cpp, and skip without it.
.venv/.llama: | .venv/bin/python
	micromamba create --yes --quiet --prefix $(CURDIR)/build/llama -c conda-forge 'llama.cpp=9222=cpu*'
	ln -sf $(CURDIR)/build/llama/bin/llama-* $(BIN)
	touch $@

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.tools: | .venv/bin/python
	$(INSTALL) cmake nanobind
	touch $@

.venv/.demo: $(SOURCES) | .venv/bin/python
	$(INSTALL) --editable '.[onnx,sentence-transformers]'
	touch $@

# TorchRec asks for FBGEMM's CUDA build; the torchrec extra brings the CPU one in its place.
.venv/.dev: $(SOURCES) | .venv/.tools
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchrec
	touch .venv/.demo $@
