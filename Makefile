PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv/lowest
PRODUCT := .venv/.product
INSTALLED := .venv/.installed
# The tests' models are tiny, so threads only get in the way of two test processes.
# Those that training starts must not spin on the other process's core.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest

.PHONY: install demo docs test test-browser test-cluster test-image test-lowest lint

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# patchlight alone, which is all that the demo needs.
$(PRODUCT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

# With every optional feature, and the tools that test and check it.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[test,lint,docs]"
	touch $@ $(PRODUCT)

demo: $(PRODUCT)
	$(BIN)/patchlight demo

# The manual as a site, in site/. A dead link or anchor, or a page outside the navigation, fails.
# mkdocstrings looks on the PATH for ruff, with which it lays out long signatures.
docs: install
	PATH="$(BIN):$$PATH" mkdocs build --strict

test: install
	$(PYTEST) --numprocesses 2 --dist loadfile

test-browser: install
	$(PYTEST) tests/browser

test-cluster: install
	$(PYTEST) tests/cluster/test_slurm.py tests/cluster/test_ray.py

test-image: install
	$(PYTEST) tests/cluster/test_image.py

# The oldest version of each dependency that pyproject.toml allows, in an environment of its own.
# torchvision is named because its newest release would bring the newest torch.
test-lowest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --python $(LOWEST) --resolution lowest-direct --only-binary :all: \
		--requirement pyproject.toml --editable . "torchvision>=0.21" \
		"pytest>=8" "hypothesis>=6.100" "pandas>=2.2.2"
	$(LOWEST)/bin/python -m patchlight demo --out $(LOWEST)/demo
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest tests/encoding/test_int8.py tests/encoding/test_own_backbones.py \
		-k "backbones or real_tissue or transformers_patch"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.11 check --error-on-warnings patchlight
