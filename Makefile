# Each target makes its own environment in $(VENV). `make test PYTHON=python3.13` picks the interpreter.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet

# CUDA 13 needs driver 580. Without an NVIDIA GPU there is no extra.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eo '^[0-9]+' | head -1)
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
comma := ,

.PHONY: demo test lint notebooks benchmark

demo: $(VENV)/has-package
	$(BIN)/python -m pallas_ops.demo $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute notebooks/*.ipynb

benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/has-package: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*$(if $(CUDA),$(comma)$(CUDA))]'
	@touch $@

$(BIN)/python:
	@$(or $(PYTHON),false) -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null || { \
		echo "pallas_ops needs Python 3.12 or later. Install one (for example with 'uv python install 3.12')," >&2; \
		echo "and if it is not on PATH, name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }
