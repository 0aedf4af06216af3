PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Named after the interpreter, so that asking for another one rebuilds the environment.
INSTALLED := $(VENV)/.installed-$(notdir $(PYTHON))

.PHONY: install demo test

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -f $@ || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/pyrocrl demo

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
