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

# The wheels are built with zig, which links against this old glibc on any machine.
ARCHITECTURES := x86_64 aarch64
GLIBC := 2.17
MANYLINUX := manylinux_$(subst .,_,$(GLIBC))
TOOLS := .venv-tools
ZIG = $(shell $(TOOLS)/bin/python -c "import ziglang; print(ziglang.__path__[0])")/zig

FUZZ_SECONDS ?= 600
KERNEL := rbstorage/kernel/native
C_FILES := $(wildcard $(KERNEL)/*.c $(KERNEL)/*/*.c)
C_HEADERS := $(wildcard $(KERNEL)/*.h $(KERNEL)/*/*.h)
C_WARNINGS := -std=c11 -Wall -Wextra -Wshadow -Wpedantic -Werror
# The kernel without Python.
SANITIZED = clang $(C_WARNINGS) -g -O1 -fno-sanitize-recover=all -I$(KERNEL) \
	$(filter-out %bindings.c %/arguments.c $(LEFT_OUT),$(C_FILES))

.PHONY: bench demo dist docs fuzz fuzz-codec fuzz-ring lint test
.PHONY: test-arm test-conda test-newest test-oldest test-threads test-torchrl-0.13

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

# It needs Python 3.11. dm_control works only with the MuJoCo of its day.
test-oldest:
	pins=$$($(PYTHON) tests/platforms/lower_bounds.py) && \
		$(MAKE) test VENV=.venv-oldest PINS="$$pins mujoco==3.2.5"

# It needs: apt install qemu-user-static mmdebstrap
test-arm: dist $(VENV)/.installed-test
	tests/platforms/on_arm.sh $(abspath $(BIN))/python $(PINS)

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --conf-dir docs . build/docs

# Each wheel is built from the source archive, which shows that the archive is whole.
dist: $(TOOLS)/.installed
	rm -rf dist
	$(TOOLS)/bin/python -m build --sdist
	for machine in $(ARCHITECTURES); do \
		CC="$(ZIG) cc -s -target $$machine-linux-gnu.$(GLIBC)" \
		$(TOOLS)/bin/pip wheel dist/*.tar.gz --no-deps --no-cache-dir --wheel-dir dist \
			--config-settings=--build-option=--plat-name=$(MANYLINUX)_$$machine \
		&& $(TOOLS)/bin/auditwheel show dist/*_$$machine.whl | tr '\n' ' ' \
		| grep -o 'is consistent with the following platform tag: "$(MANYLINUX)_' || exit; \
	done
	$(TOOLS)/bin/twine check --strict dist/*

$(TOOLS)/.installed: Makefile
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install "auditwheel>=6.3" build "pip>=23.1" twine ziglang
	touch $@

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
