PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
VERSIONS ?= newest torch-2.11 oldest python-3.12 python-3.13 python-3.14
VERSION_VENVS ?= .venvs
# Threads that spin while they wait would take the cores from the other worker.
# Tests start many processes, and each would compile the sources anew without bytecode.
TESTING := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE=
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: install demo test test-extended test-all test-versions lint docs bench bench-train bench-sharding bench-data bench-zch bench-inference bench-retrieval bench-quality bench-updates bench-serve gpu-kit gpu-check

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ $(VENV)/.runtime

# TorchRec is the peer of the tests and benchmarks. Its own requirements would pull in a CUDA build.
$(VENV)/.peer: $(VENV)/.installed
	$(PIP) --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
	$(PIP) --no-warn-conflicts torchmetrics tensordict iopath pyre-extensions tqdm
	touch $@

demo: $(VENV)/.runtime
	$(BIN)/jagrec train --out runs/demo --overwrite

test: install
	$(TESTING) $(BIN)/python $(PYTEST) -m "not extended and not slow" $(ARGS)

test-extended: install
	$(TESTING) $(BIN)/python $(PYTEST) -m "extended and not slow" $(ARGS)

test-all: install
	$(TESTING) $(BIN)/python $(PYTEST) $(ARGS)

test-versions: $(addprefix test-on-,$(VERSIONS))

# Each environment takes several GB, since PyPI's torch for Linux is a CUDA build.
# python-3.X takes python3.X from PATH.
test-on-%:
	$(if $(filter python-%,$*),$(subst -,,$*),$(PYTHON)) -m venv $(VERSION_VENVS)/$*
	$(PYTHON) .ci/pins.py $* > $(VERSION_VENVS)/$*/pins.txt
	$(VERSION_VENVS)/$*/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager \
		--requirement $(VERSION_VENVS)/$*/pins.txt --editable ".[test]"
	$(TESTING) $(VERSION_VENVS)/$*/bin/python $(PYTEST) $(ARGS)

# With a network: gather what a GPU machine lacks. docs/gpu.md has the options.
gpu-kit:
	$(PYTHON) .ci/gpu_check.py gather $(ARGS)

# PYTHON needs a CUDA build of PyTorch, and Triton. The rest comes from the kit.
gpu-check:
	$(PYTHON) .ci/gpu_check.py run $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.peer
	$(BIN)/jagrec bench embeddings $(ARGS)

bench-train: $(VENV)/.peer
	$(BIN)/jagrec bench train $(ARGS)

bench-sharding: $(VENV)/.peer
	$(BIN)/jagrec bench sharding $(ARGS)

bench-data: $(VENV)/.peer
	$(BIN)/jagrec bench data $(ARGS)

bench-zch: $(VENV)/.peer
	$(BIN)/jagrec bench zch $(ARGS)

bench-updates: install
	$(BIN)/jagrec bench updates $(ARGS)

bench-serve: install
	$(BIN)/jagrec bench serve $(ARGS)

bench-inference: $(VENV)/.peer
	$(BIN)/jagrec bench inference $(ARGS)

bench-retrieval: install
	$(BIN)/jagrec bench retrieval $(ARGS)

bench-quality: install
	$(PIP) catboost
	$(BIN)/jagrec bench quality $(ARGS)
