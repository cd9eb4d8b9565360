PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-faults test-gpu benchmark-speed benchmark-peers benchmark-gpu

demo: .venv/ready  ## the main job, on generated data
	$(BIN)/python jobs/tune_gpan.py --trials 8

test: .venv/ready  ## a file stays in one process, since its tests share a Ray or a server
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-faults: .venv/ready  ## needs PostgreSQL, Valkey and SeaweedFS; see docs/operations.md
	$(BIN)/pytest -m faults

test-gpu:  ## uses the Python at hand, so that it runs on a GPU box with only the core's dependencies
	$(PYTHON) -m pytest --noconftest tests/test_gpu.py

benchmark-speed: .venv/ready
	$(BIN)/python benchmarks/speed.py diginetica

benchmark-peers: .venv/ready .venv-rectools/ready
	$(BIN)/python benchmarks/speed.py movielens-1m diginetica --peer .venv-rectools/bin/python

benchmark-gpu:
	PYTHONPATH=. $(PYTHON) benchmarks/speed.py --gpu

.venv-rectools/ready: benchmarks/rectools-requirements.txt
	$(PYTHON) -m venv .venv-rectools
	.venv-rectools/bin/pip install --quiet --requirement $<
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
