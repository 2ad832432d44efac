MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PACKAGES := api core perf plugins scheduler

.PHONY: serve test test-full lint

serve: .venv/serving
	$(BIN)/heddle serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest

test-full: .venv/testing
	$(BIN)/pytest -m full

# mypy finds a package by its folder, so it gets a link named heddle.
lint: .venv/testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/src && ln -sfn ../.. .venv/src/heddle
	MYPYPATH=.venv/src $(BIN)/mypy $(PACKAGES:%=-p heddle.%)
	$(BIN)/lint-imports

.venv/serving: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -e .
	touch $@

.venv/testing: .venv/serving
	$(BIN)/pip install -e '.[test]'
	touch $@
