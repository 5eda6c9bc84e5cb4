# Each target makes the environment that it needs. To use your own: make test VENV=/path/to/venv
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests/support/native -name '*.h' -o -name '*.cpp' -o -name '*.cu')
export TK_REQUIRE_EXTENSION := 1

.PHONY: demo test installs lint bench sanitize

demo: $(VENV)/.installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --dist worksteal

installs: $(VENV)/.installed-dev
	rm -rf build/wheel build/lib.*
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel .
	OMP_WAIT_POLICY=passive TK_WHEEL=$$(echo build/wheel/*.whl) \
		$(BIN)/python -m pytest -q -n auto --dist worksteal tests/test_installs.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

sanitize: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q tests/kernels --backends sanitized

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
