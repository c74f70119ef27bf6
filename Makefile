# Each target makes its own environment. PIP_ARGS adds to the install, as in PIP_ARGS=torch==2.6.0.
PYTHON ?= python3
VENV ?= .venv
GPUS ?= cuda

.PHONY: demo test test-gpu bench docs
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(VENV)/bin/distplug demo

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --numprocesses 2

# The figures go to build/gpu. GPUS=cuda:0-3 chooses the cards for the benchmarks.
test-gpu: $(VENV)/installed-test
	$(VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(VENV)/bin/python -m pytest -m cuda
	$(VENV)/bin/python -m benchmarks --devices $(GPUS) --out build/gpu

bench: $(VENV)/installed-bench
	$(VENV)/bin/python -m benchmarks

docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build

$(VENV)/installed-%: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@
