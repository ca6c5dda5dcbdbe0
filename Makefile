PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist worksteal
VENV ?= .venv
BIN := $(VENV)/bin
MICROMAMBA ?= micromamba
# A version, such as 3.10, makes VENV an environment of conda-forge's Python in place of PYTHON.
CONDA_FORGE_PYTHON :=

# torchrl's compiled extension, which prioritized samplers need, loads only with the torch that it
# was built against, and its metadata does not say which.
PINS := torch==2.14.1 torchvision==0.29.1 torchrl==0.15.0
# Its RayCollector calls a function that later versions of Ray have dropped.
PINS_0_13 := torch==2.12.1 torchvision==0.27.1 torchrl==0.13.3 ray==2.49.2
PINS_NEWEST := torch==2.16.0 torchvision==0.29.2 torchrl==0.15.0

FUZZ_SECONDS ?= 600
KERNEL := rbstorage/kernel/native
C_FILES := $(wildcard $(KERNEL)/*.c $(KERNEL)/*/*.c)
C_HEADERS := $(wildcard $(KERNEL)/*.h $(KERNEL)/*/*.h)
C_WARNINGS := -std=c11 -Wall -Wextra -Wshadow -Wpedantic -Werror
# The kernel without Python.
SANITIZED = clang $(C_WARNINGS) -g -O1 -fno-sanitize-recover=all -I$(KERNEL) \
	$(filter-out %bindings.c %/arguments.c $(LEFT_OUT),$(C_FILES))

.PHONY: fuzz fuzz-codec fuzz-ring test-threads demo test lint bench test-conda test-newest test-torchrl-0.13

demo: $(VENV)/.installed-demo
	$(BIN)/rbstorage demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CC) $(C_WARNINGS) -fsyntax-only $(C_FILES)

# These three need clang with its sanitizers: apt install clang libclang-rt-dev
fuzz: fuzz-codec fuzz-ring

fuzz-codec: LEFT_OUT := %/commit.c %/share.c
fuzz-codec fuzz-ring: fuzz-%:
	mkdir -p build/corpus-$*
	$(SANITIZED) -fsanitize=fuzzer,address,undefined tests/kernel/fuzz_$*.c -o build/$@
	build/$@ -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -artifact_prefix=build/ build/corpus-$*

test-threads:
	mkdir -p build
	$(SANITIZED) -fsanitize=thread -DTHREADED tests/kernel/fuzz_ring.c -o build/threads
	build/threads

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks

test-conda:
	$(MAKE) test VENV=.venv-conda CONDA_FORGE_PYTHON=3.10

test-newest:
	$(MAKE) test VENV=.venv-newest CONDA_FORGE_PYTHON=3.14 PINS="$(PINS_NEWEST)"

test-torchrl-0.13:
	$(MAKE) test VENV=.venv-torchrl-0.13 PINS="$(PINS_0_13)"

$(BIN)/pip:
ifdef CONDA_FORGE_PYTHON
	$(MICROMAMBA) create --yes --prefix "$(abspath $(VENV))" \
		--override-channels --channel conda-forge python=$(CONDA_FORGE_PYTHON) pip
else
	$(PYTHON) -m venv $(VENV)
endif

# One stamp for each extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml setup.py Makefile $(C_FILES) $(C_HEADERS) | $(BIN)/pip
	$(BIN)/python -m pip install $(PINS) --editable ".[$*]"
	touch $@
