PYTHON ?= python3
PYTEST_ARGS ?= -n 2
VENV ?= .venv
BIN := $(VENV)/bin

# torchrl's compiled extension, which prioritized samplers need, loads only with the torch that it
# was built against, and its metadata does not say which.
PINS := torch==2.14.1 torchvision==0.29.1 torchrl==0.15.0
# Its RayCollector calls a function that later versions of Ray have dropped.
PINS_0_13 := torch==2.12.1 torchvision==0.27.1 torchrl==0.13.3 ray==2.49.2

.PHONY: demo test lint bench test-torchrl-0.13

demo: $(VENV)/.installed-demo
	$(BIN)/rbstorage demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks

test-torchrl-0.13:
	$(MAKE) test VENV=.venv-torchrl-0.13 PINS="$(PINS_0_13)"

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/python -m pip install $(PINS) --editable ".[$*]"
	touch $@
