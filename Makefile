PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo install test test-slow lint

demo: install
	$(BIN)/kh-jax demo

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# libtpu is built for x86-64 only, and not every package index offers it.
test-slow: $(VENV)/.installed-dev $(VENV)/.installed-peers $(VENV)/.installed-beam
	@$(MAKE) --no-print-directory $(VENV)/.installed-tpu || \
		echo "WARNING: the tpu extra could not be installed, so the tests that compile for TPU are SKIPPED."
	$(BIN)/pytest -n 2 --dist loadfile -m slow -rfEs

# mypy does not follow pyproject.toml's mapping of tasks/ and launch/ into kh_jax, so it checks a copy that is
# laid out like the installed package.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r kh_jax benchmarks build/typed && cp -r tasks launch gin_configs build/typed/kh_jax
	$(BIN)/mypy build/typed/kh_jax build/typed/benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kh_jax needs Python 3.11 or 3.12. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing kh_jax into $(VENV). This takes a few minutes, once."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --editable ".[$*]"
	@touch $@
