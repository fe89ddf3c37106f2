PYTHON ?= python3
# What pip installs as torch, such as TORCH=torch==2.13.0.
TORCH ?= torch
BIN := .venv/bin
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUT := build/demo-nvfp4
NATIVE := $(shell find csrc tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

.PHONY: build test-older-cards sanitize demo test lint format

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' 'setuptools>=77' ninja
	if nvidia-smi >/dev/null 2>&1 && ! nvcc --version 2>&1 | grep -q 'release 1[3-9]'; then \
	  $(BIN)/pip install --quiet 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*'; fi
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/tcgen quantize $(DEMO_MODEL) $(DEMO_OUT) --method search --overwrite
	$(BIN)/tcgen generate $(DEMO_OUT) 'What is gravity? Answer in two sentences.' --max-new-tokens 64
	$(BIN)/tcgen bench $(DEMO_OUT) --new-tokens 32

test: build
	$(BIN)/python -m pytest

# Runs the code of older cards, from its PTX and within their shared memory, on the card that is present.
test-older-cards: .venv/installed
	for card in 7.5 8.0 8.6 8.9; do \
	  TORCH_CUDA_ARCH_LIST=$$card $(BIN)/python setup.py --quiet build_ext && \
	  TCGEN_OPS_LIBRARY=build/native_$$(echo $$card | tr -d .)/_C.abi3.so \
	    $(BIN)/python -m pytest -m gpu tests/ops tests/nn/test_linear.py || exit; \
	done

sanitize: build
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=tcgen $(BIN)/python -m tests.sanitize || exit; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)
