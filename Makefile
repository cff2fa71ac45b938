PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/installed
	$(BIN)/compile examples/windowed_transformer.onnx -t tidl -o build/windowed_transformer.tidl.onnx --report build/windowed_transformer.html

test: $(VENV)/installed
	$(BIN)/pytest -n auto --rule-coverage

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/horizon_operators.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
