# Each target installs what it needs under .venvs/, with uv, for the Python in .python-version.
# uv downloads that Python if it is missing, and any `python3` can install uv.
#
#   make serve ARGS="--model openai-community/gpt2"    ARGS goes to the target's program
#   make bench CORPORA=directory                       time your own text
#   make test-gpu USE_PYTHON=env/bin/python            install nothing: for a machine with no network

PYTHON ?= python3
CUDA ?= cuda13
WORKERS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

VENV := .venvs/tokenport
PEERS := .venvs/peers
VLLM := .venvs/vllm
FLOORS := .venvs/floors
PEERS_PYTHON ?= $(PEERS)/bin/python
RUN := PYTHONPATH=core:service $(or $(USE_PYTHON),$(VENV)/bin/python)
TEXT := $(if $(CORPORA),--corpora "$(CORPORA)")
LOCAL_UV := .venvs/uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
UV_IF_LOCAL := $(filter $(LOCAL_UV),$(UV))
# Without bytecode, PYTHONDONTWRITEBYTECODE would make every process compile all that it imports.
INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(@D)

# The install of the package with the named extras, unless an interpreter is given.
installed = $(if $(USE_PYTHON),,$(VENV)/.installed $(1:%=$(VENV)/.installed-%))

.PHONY: serve test test-heavy heavy-tests test-vllm test-floors lint bench test-gpu bench-gpu soak
.NOTPARALLEL:

serve: $(call installed)
	$(RUN) -m tokenport_service serve $(ARGS)

test: $(call installed,dev)
	$(RUN) -m pytest $(WORKERS) --ignore tests/gpu --ignore tests/heavy $(ARGS)

# An environment of its own, as `transformers` is slow to import where torch is installed.
test-heavy:
	$(MAKE) VENV=.venvs/heavy heavy-tests

heavy-tests: $(call installed,heavy)
	$(RUN) -m pytest tests/heavy $(ARGS)

# An environment of its own, as vLLM requires older versions than those in constraints.txt.
test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/python -m pytest tests/heavy/test_vllm_plugin.py $(ARGS)

test-floors: $(FLOORS)/.installed
	PYTHONPATH=core:service $(FLOORS)/bin/python .ci/floors serve

lint: $(call installed,dev)
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache

bench: $(call installed,bench) $(if $(filter $(PEERS)/%,$(PEERS_PYTHON)),$(PEERS)/.installed)
	@$(RUN) -m bench --peers "$(PEERS_PYTHON)" $(TEXT) $(ARGS)

# In file order, one worker compiles the cubins while the other compiles the checked kernels.
# test_device.py reads the whole card's memory use, so it runs alone. Status 5 is "none selected".
test-gpu: export TOKENPORT_BOUNDS_CHECK=1
test-gpu: $(call installed,dev $(CUDA))
	$(RUN) -m pytest $(WORKERS) --no-loadscope-reorder tests/gpu \
		--ignore tests/gpu/test_device.py $(ARGS)
	$(RUN) -m pytest tests/gpu/test_device.py $(ARGS) || test $$? = 5

bench-gpu: $(call installed,bench $(CUDA))
	@$(RUN) -m bench.gpu $(TEXT) $(ARGS)

soak: $(call installed,dev soak)
	@$(RUN) -m tests.soak $(TEXT) $(ARGS)

# Outside the checkout, where .python-version cannot make pyenv's `python3` fail.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venvs/uv"
	.venvs/uv/bin/python -m pip install --quiet --constraint constraints.txt uv

# `+gil` excludes free-threaded builds.
$(addsuffix /pyvenv.cfg,$(VENV) $(PEERS) $(VLLM) $(FLOORS)): .python-version | $(UV_IF_LOCAL)
	$(UV) venv --quiet --clear --no-project --python "$$(cat .python-version)+gil" $(@D)

$(VENV)/.installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt | $(UV_IF_LOCAL)
	@echo "Installing Tokenport into $(VENV)"
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed | $(UV_IF_LOCAL)
	$(INSTALL) --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(PEERS)/.installed: $(PEERS)/pyvenv.cfg bench/peers.txt | $(UV_IF_LOCAL)
	$(INSTALL) --requirement bench/peers.txt
	-$(INSTALL) --no-deps --only-binary vllm vllm==0.36.0
	@touch $@

$(VLLM)/.installed: $(VLLM)/pyvenv.cfg pyproject.toml | $(UV_IF_LOCAL)
	$(INSTALL) --editable ".[vllm]" vllm==0.36.0 httpx pytest
	@touch $@

$(FLOORS)/.installed: $(FLOORS)/pyvenv.cfg pyproject.toml | $(UV_IF_LOCAL)
	$(@D)/bin/python .ci/floors pins formats chat transformers arrow >$(@D)/requirements.txt
	$(INSTALL) --no-compile-bytecode --only-binary :all: --requirement $(@D)/requirements.txt
	@touch $@
