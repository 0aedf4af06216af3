PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Named after the interpreter, so that asking for another one rebuilds the environment.
INSTALLED := $(VENV)/.installed-$(notdir $(PYTHON))
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-all test-quick lint pytest test-lowest docs studies

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) .ci/check_platform.py
	test -f $@ || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/pyrocrl demo

docs: $(INSTALLED)
	$(BIN)/python docs/build.py

# Takes minutes, and downloads the studies' data. The pages that it writes are committed.
studies: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[studies]"
	$(BIN)/python studies/render.py

test: $(INSTALLED)
	$(MAKE) --jobs 2 pytest lint docs

# With the slow tests, which take most of an hour on one core.
test-all: lint docs
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# Oracles and contracts, which fit nothing large.
test-quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) tests/geometry tests/models tests/test_metrics.py tests/io/test_released_files.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow"

# The oldest version of each dependency that pyproject.toml allows, in an environment of its own.
test-lowest: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python $(VENV)-lowest
	$(BIN)/uv pip install --quiet --python $(VENV)-lowest --resolution lowest-direct --editable ".[dev]"
	OMP_NUM_THREADS=1 $(VENV)-lowest/bin/$(PYTEST)
