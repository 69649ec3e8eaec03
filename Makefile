PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-long install lint examples gpu-check gpu-wheels oldest resolve bench-detection bench-field bench-generated bench-speed bench-soak

run: install
	$(BIN)/parity serve $(ARGS)

# One thread for each process. With three on two cores, one works while another waits for a server.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile

test: install
	$(PYTEST) -m "not long" $(ARGS)

test-long: install
	$(PYTEST) -m long $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The full-size specs, which take minutes.
examples: install
	for spec in examples/upstream/*.yaml examples/byo/*.yaml; do $(BIN)/parity run $$spec || failed=1; done; \
	exit $${failed:-0}

# It tests the torch and Triton that the machine has. Other missing packages come from gpu-wheels.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

gpu-wheels:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu.wheels $(ARGS)

# A smoke test on the lowest versions that pyproject.toml allows, torch aside.
oldest: install
	$(BIN)/python .ci/oldest.py

# Whether the pins suit PyPI's own torch, on each platform and Python.
resolve: install
	$(BIN)/python .ci/resolve.py

bench-detection: install
	$(BIN)/python -m benchmarks.detection $(ARGS)

bench-field: install
	$(BIN)/python -m benchmarks.field $(ARGS)

bench-generated: install
	$(BIN)/python -m benchmarks.generated $(ARGS)

bench-speed: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Needs postgres on PATH.
bench-soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

install: $(INSTALLED)

# torch goes first and alone, so that no other package's range chooses its build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,onnx,int8,jax,postgres]"
	$(BIN)/python -m parity.models.fairseq_mha.install
	touch $@
