PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
GPU_TESTS := tests/modules/test_contract.py tests/optim/test_formulas.py tests/gpu

.PHONY: install demo test lint docs bench bench-train bench-sharding bench-data bench-zch bench-inference gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[dev]"
	touch $@

# TorchRec is the peer of the tests and benchmarks. Its own requirements would pull in a CUDA build.
$(VENV)/.peer: $(VENV)/.installed
	$(PIP) --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
	$(PIP) --no-warn-conflicts torchmetrics tensordict iopath pyre-extensions tqdm
	touch $@

demo: install
	$(BIN)/jagrec train --out runs/demo --overwrite

# Threads that spin while they wait would take the cores from the other worker.
# Tests start many processes, and each would compile the sources anew without bytecode.
test: install
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile

# It installs nothing, so PYTHON needs a CUDA build of PyTorch, Triton, pytest and pytest-xdist.
gpu-check: export PYTHONPATH := $(CURDIR)/src
gpu-check:
	$(PYTHON) -c "import torch, triton; assert torch.cuda.is_available(), 'there is no GPU'"
	$(PYTHON) -m pytest -n 8 -k "triton" $(GPU_TESTS)
	$(PYTHON) -m jagrec bench embeddings --device cuda --suite bandwidth --no-plain --rounds 3
	$(PYTHON) -m jagrec bench embeddings --device cuda --suite dlrm --rounds 3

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

bench-inference: $(VENV)/.peer
	$(BIN)/jagrec bench inference $(ARGS)
