# Each target first creates .venv with bytewarp and the tools that it needs. ARGS goes to the command.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
MARKS ?= not slow
BIN := $(VENV)/bin
FOLDERS := tracer lowering runtime

.PHONY: run test bench lint format generate typing clean

run: $(VENV)/.installed
	$(BIN)/python -m bytewarp demo $(ARGS)

# Many tests start a Python of their own, which would compile the source anew under PYTHONDONTWRITEBYTECODE.
# There is a process for each core, so BLAS's own threads would only take time from the others.
test: $(VENV)/.installed-$(EXTRAS)
	@$(BIN)/python -m compileall -q jit $(FOLDERS)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --timeout 600 -m "$(MARKS)" $(ARGS)

bench: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/.installed-$(EXTRAS) typing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	MYPYPATH=.typing $(BIN)/mypy -p bytewarp -m tests.typed_kernel

format: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Rewrites the files that are made from declarations and docstrings. A test fails when one is out of date.
generate: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/python -m bytewarp.lowering.intrinsics.reference > docs/intrinsics-reference.md
	$(BIN)/python -m bytewarp.cli.generate.host_api > docs/host-api.md
	$(BIN)/python -m bytewarp.cli.generate.stubs > jit/__init__.pyi
	$(BIN)/ruff format --quiet jit/__init__.pyi

# Type checkers and editors do not follow the package-dir mapping, so give them links in the installed shape.
typing:
	@rm -rf .typing && mkdir -p .typing/bytewarp
	@for path in $(filter-out jit/__pycache__,$(wildcard jit/*)) $(FOLDERS); do ln -s ../../$$path .typing/bytewarp/; done

clean:
	rm -rf $(VENV) .venv-* .typing build dist *.egg-info .mypy_cache .ruff_cache .pytest_cache .hypothesis

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bytewarp needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
