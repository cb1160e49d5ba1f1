PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
OUT ?= outputs
NGPU ?= 4
# More than the cores, since many tests wait for a server to start or a job to stall.
WORKERS ?= 3
# A version such as 2.11.0. Left empty, it is the newest, or without a GPU the newest CPU build that pip offers.
TORCH ?=

# For gpu-check: cuda, or simulated.
DEVICE ?= cuda

.PHONY: install run test lint gpu-check

install: $(VENV)/.installed

run: install
	$(VENV)/bin/python test_runner.py $(OUT) --ngpu $(NGPU) $(ARGS)

test: install
	$(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

gpu-check: install
	$(VENV)/bin/python scripts/gpu_check.py $(OUT)/gpu-check --device $(DEVICE) $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python scripts/install.py --extras '$(EXTRAS)' --torch '$(TORCH)'
	touch $@
