PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests' models are tiny, so threads only get in the way of two test processes.
# Those that training starts must not spin on the other process's core.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest

.PHONY: install demo test test-browser test-cluster test-image lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/patchlight demo

test: install
	$(PYTEST) --numprocesses 2 --dist loadfile

test-browser: install
	$(PYTEST) tests/browser

test-cluster: install
	$(PYTEST) tests/cluster/test_slurm.py tests/cluster/test_ray.py

test-image: install
	$(PYTEST) tests/cluster/test_image.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.11 check --error-on-warnings patchlight
