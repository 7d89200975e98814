PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo install test test-slow test-gpu benchmark-gpu accelerator lint docs laid-out

demo: install
	$(BIN)/kh-jax demo

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# libtpu is built for x86-64 only, and not every package index offers it.
test-slow: $(VENV)/.installed-dev $(VENV)/.installed-peers $(VENV)/.installed-beam $(VENV)/gpu-compiler
	@$(MAKE) --no-print-directory $(VENV)/.installed-tpu || \
		echo "WARNING: the tpu extra could not be installed, so the tests that compile for TPU are SKIPPED."
	$(BIN)/pytest -n 2 --dist loadfile -m slow -rfEs

# These two install nothing, so they need no network. GPU_PYTHON needs jax with CUDA, flax, optax, etils, filelock,
# regex, safetensors, tokenizers and pytest, and for the benchmark's peer torch and transformers.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
ON_GPU := PYTHONPATH=build/laid-out$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -P

test-gpu: accelerator
	$(ON_GPU) -m pytest tests/gpu --confcutdir tests/gpu -o pythonpath= -rfEs

benchmark-gpu: accelerator
	$(ON_GPU) build/laid-out/speed_gpu.py

accelerator: laid-out
	@$(ON_GPU) -c 'import jax, sys; jax.default_backend() != "cpu" or sys.exit("JAX finds no GPU here. Is the cuda extra installed?")'

lint: $(VENV)/.installed-dev laid-out
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/laid-out && $(abspath $(BIN))/lint-imports $(CURDIR)/pyproject.toml --no-cache --no-logo
	$(BIN)/mypy build/laid-out

docs: install
	$(BIN)/python -P docs/write_reference.py

# A copy that is laid out like the installed package. Neither mypy nor a bare Python follows pyproject.toml's
# mapping of tasks/ and launch/ into kh_jax.
laid-out:
	@rm -rf build/laid-out && mkdir -p build/laid-out
	@cp -r kh_jax benchmarks/*.py docs/*.py build/laid-out && cp -r tasks launch gin_configs build/laid-out/kh_jax

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kh_jax needs Python 3.11 or 3.12. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing kh_jax into $(VENV). This takes a few minutes, once."
	$(INSTALL) --editable .
	@touch $@

# The 0.6 GB of the cuda extra that compiling needs. It lies apart, since JAX would look for a GPU at every start.
$(VENV)/gpu-compiler: constraints.txt | $(BIN)/python
	rm -rf $@ && $(INSTALL) --no-deps --target $@ jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --editable ".[$*]"
	@touch $@
