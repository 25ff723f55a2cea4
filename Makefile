PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= gpu-check
# What a stock CUDA image with torch and transformers lacks, and the Python that it has.
GPU_WHEELS ?= 'av>=18,<20' cykooz-resizer 'pillow>=13,<13.1' platformdirs webencodings xxhash
GPU_PYTHON ?= 3.12

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
PEERS ?= build/peers

.PHONY: install demo docs test test-all faults lint peers install-check extras-check vllm-check kernel-check gpu-check gpu-rehearsal gpu-wheels

install: $(VENV)/.dev

$(VENV)/.cpu: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[cpu]"
	touch $@

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[cpu,dev]"
	touch $@ $(VENV)/.cpu

demo: $(VENV)/.cpu
	$(BIN)/reelvec demo

docs: install
	$(BIN)/python docs/make_api.py

test: install
	$(PYTEST) -m 'not slow and not real_model'

test-all: test
	$(PYTEST) -m 'slow or real_model'

faults: install
	REELVEC_KILLS=200 REELVEC_DAMAGES=300 REELVEC_SERVER_KILLS=50 \
		$(BIN)/pytest tests/faults -rP

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The rivals that reelvec does not need, in an environment that borrows the rest from the main one.
peers: install
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > \
		"$$($(PEERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(PEERS)/bin/python -m pip install decord nncf pixeltable

install-check: install
	$(BIN)/python tests/install_check.py

extras-check: install
	$(BIN)/python tests/extras_check.py

# vLLM's wheel is only read: its source says what the calls to it must look like.
vllm-check: install
	$(BIN)/python -m pip download --quiet --no-deps --dest build/vllm 'vllm>=0.36,<0.37'
	REELVEC_VLLM_WHEEL=$$(ls build/vllm/vllm-*.whl | tail -1) $(BIN)/pytest tests/extract/test_vllm.py

kernel-check:
	cmake -S . -B build
	cmake --build build --parallel 2
	ctest --test-dir build --output-on-failure

# It installs nothing, and runs on the checkout's environment if there is one.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -P tests/gpu_check.py $(OUT)

gpu-rehearsal: install
	$(BIN)/python -P tests/gpu_rehearsal.py

gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --dest .whl --no-deps --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 $(GPU_WHEELS)
	test $$(du -sm .whl | cut -f1) -lt 60
