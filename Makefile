PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: demo test test-slow test-paper test-pretrained test-jaxpr lint docs

demo: $(VENV)/.installed
	$(BIN)/lossax demo $(ARGS)

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow and not pretrained" $(ARGS)

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m "slow and not pretrained and not paper" $(ARGS)

test-paper: $(VENV)/.installed-test
	$(PYTEST) -m paper $(ARGS)

# Real models spend their time running, so these keep the compiler's optimizations.
test-pretrained: $(VENV)/.installed-test
	XLA_FLAGS= $(PYTEST) -m pretrained $(ARGS)

# The tests most exposed to JAX's release, for a quick look at another one.
test-jaxpr: $(VENV)/.installed-test
	$(PYTEST) -m "not slow and not pretrained" $(ARGS) tests/_lossax/jaxpr tests/_lossax/model \
		tests/kbfgs_jax/statistics/test_discovery.py tests/landscape_jax/alignment \
		tests/kbfgs_jax/full_batch/test_least_squares.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
