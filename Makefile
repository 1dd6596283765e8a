PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-gpu lint docs bench bench-gpu

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4

# Triton's kernels run on a GPU if there is one, and in Triton's interpreter if not.
test-gpu: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt "triton>=3.6,<3.10"
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 tests/gpu

docs: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[docs]"
	$(BIN)/sphinx-build --fail-on-warning docs docs/_build

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/run.py

bench-gpu: $(READY)
	$(BIN)/python benchmarks/run.py gpu

$(READY): pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
