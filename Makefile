PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

TEST_WORKERS ?= 2
BENCH_DATA ?= $(wildcard $(or $(CHESTLAB_TEST_DATA),../shared/data)/sarscov2-ct)
GPU_BENCH = PIP_NO_INDEX=1 HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.bench --minutes 8 --out runs/gpu-check

.PHONY: install demo test test-all lint docs reference bench peers gpu-check

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/chestlab demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" -n $(TEST_WORKERS) --dist worksteal

test-all: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(TEST_WORKERS) --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

reference: $(READY)
	$(BIN)/python -m chestlab.experiments.cli.commands_page > docs/reference/commands.md
	$(BIN)/python -m chestlab.experiments.commands.settings_page > docs/reference/settings.md

bench: $(READY)
	$(BIN)/python -m benchmarks.bench $(if $(BENCH_DATA),--data "$(BENCH_DATA)") $(BENCH_OPTIONS)

peers: $(READY)
	$(BIN)/python -m benchmarks.bench --install

gpu-check: $(READY)
	$(BIN)/chestlab doctor
	$(BIN)/pytest -m device
	$(GPU_BENCH)/moco --only moco --without ours_again 0.1.0 0.3.0
	$(GPU_BENCH)/loop --only loop
	$(GPU_BENCH)/commands --only input predict epochs workers --rounds 1
