# Every target sets up what it needs: system packages, then .venv, then the extension.
PYTHON ?= python3
BUILD := build/dev
BIN := .venv/bin
LLVM := 22
PACKAGES := g++ cmake ninja-build ccache llvm-$(LLVM)-dev zlib1g-dev libzstd-dev libgtest-dev libgmock-dev libboost-dev libboost-context-dev \
	clang-format-$(LLVM) clang-tidy-$(LLVM) python3-dev python3-venv
CXX_FILES = $(shell find src tests examples -name '*.cpp' -o -name '*.h' -o -name '*.cuh')
JOBS := $(shell nproc)

.PHONY: demo test conformance sanitize lint format benchmark wheel build packages

demo: build
	$(BIN)/python examples/demo.py

test: build
	$(BUILD)/core_tests --gtest_brief=1
	$(BIN)/pytest -q -n $(JOBS)

# All of what the tests run a slice of. It takes about an hour.
conformance: build
	$(BIN)/python tests/python/op_database.py
	$(BIN)/python tests/python/fuzz.py --count 20000

FUZZ_SECONDS ?= 60
sanitize: packages
	@scripts/install-packages clang-$(LLVM) libclang-rt-$(LLVM)-dev
	cmake -S . -B build/sanitize -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=clang++-$(LLVM) \
		-DFIRESTEEL_PYTHON=OFF -DFIRESTEEL_TESTS=ON -DFIRESTEEL_SANITIZE=ON
	cmake --build build/sanitize --target core_tests fuzz_ir_parser fuzz_cache_reader
	build/sanitize/core_tests --gtest_brief=1
	cd build/sanitize && mkdir -p graphs && ./fuzz_cache_reader -max_total_time=$(FUZZ_SECONDS) && \
		./fuzz_ir_parser -max_total_time=$(FUZZ_SECONDS) -timeout=10 graphs ../../tests/fuzzers/graphs

lint: build
	clang-format-$(LLVM) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter src/%.cpp tests/%.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy-$(LLVM) --quiet -p $(BUILD)
	clang-tidy-$(LLVM) --quiet $(filter examples/%,$(CXX_FILES)) -- -std=c++20 -Isrc '-DFIRESTEEL_INTERFACE=""'

format: .venv/ready
	@clang-format-$(LLVM) -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

benchmark: build
	$(BIN)/python benchmarks/compare.py

wheel: .venv/ready
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist .

# The edit-build loop: this recompiles what changed and puts the extension into .venv.
build: $(BUILD)/ready
	cmake --build $(BUILD)
	cmake --install $(BUILD) --prefix "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"

$(BUILD)/ready: .venv/ready
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
		-C build-dir=$(BUILD) -C cmake.define.FIRESTEEL_TESTS=ON
	touch $@

.venv/ready: pyproject.toml | packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement pyproject.toml --extra dev
	touch $@

packages:
	@scripts/install-packages $(PACKAGES)
