PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-cuda survey lint kit

demo: .venv/installed
	$(BIN)/torchrun launch/train.py --deepspeed zero3

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-quick: .venv/installed-dev
	$(BIN)/pytest -m "not multiprocess"

# The attention kernel compiled for each card, and interpreted. It needs a CUDA build of torch, and no GPU.
test-cuda: .venv-cuda/installed
	.venv-cuda/bin/pytest tests/cuda_build -k compiles
	TRITON_INTERPRET=1 .venv-cuda/bin/pytest tests/cuda_build -k interpreted

# Every model class that transformers has, trained tiny. It rewrites docs/architectures.md.
survey: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal tests/survey --junitxml outputs/survey.xml -o junit_family=xunit1
	$(BIN)/python -m tests.survey.table outputs/survey.xml > docs/architectures.md

# What a GPU machine with no network needs for the benchmarks. CORPUS names the folder of users.json.
kit: .venv/installed
	$(BIN)/python -m benchmarks.kit gather outputs/kit $(if $(CORPUS),--corpus "$(CORPUS)")

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# torchvision has a folder of its own, so that text is also tested without it. Its compiled operators do not load beside
# every build of torch, and no processor uses them, so the module that registers them is emptied.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/torchvision torchvision
	: > .venv/torchvision/torchvision/_meta_registrations.py
	touch $@

.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet "torch==2.14.*" bitsandbytes hypothesis pytest --editable .
	touch $@
