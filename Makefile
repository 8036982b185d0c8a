# Every target sets up what it needs in .venv. PYTHON=/path/to/python chooses the interpreter.
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
CANDIDATES := $(or $(PYTHON),python3.12 python3.13 python3 python $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin/python))
IS_SUITABLE := 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))'
FOUND = $(firstword $(foreach one,$(CANDIDATES),$(shell $(one) -c $(IS_SUITABLE) 2>/dev/null && echo $(one))))

.PHONY: demo test test-slow lint docs benchmark

demo: .venv/package.stamp
	@$(BIN)/python examples/demo.py

test: .venv/test.stamp
	$(PYTEST) -m "not slow"

test-slow: .venv/test.stamp
	$(PYTEST) -m slow

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m docs.build $(PAGES)

benchmark: .venv/package.stamp
	$(BIN)/python -m tests.benchmarks.speed

$(BIN)/python:
	@$(or $(FOUND),$(error pymc_calib needs Python 3.12 or later with its venv module; install it, or set PYTHON=/path/to/python)) -m venv .venv

# The second --quiet leaves only errors: pip relays a notice from setuptools about every editable install.
.venv/package.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing pymc_calib and its dependencies in .venv"
	@$(INSTALL) --upgrade "pip>=25.1"
	@$(INSTALL) --quiet --editable .
	@touch $@

.PRECIOUS: .venv/%.stamp
.venv/%.stamp: .venv/package.stamp
	$(INSTALL) --group $*
	@touch $@
