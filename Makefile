# Each target makes its own environment. PIP_ARGS adds to the install, as in PIP_ARGS=torch==2.6.0.
PYTHON ?= python3
VENV ?= .venv
GPUS ?= cuda

.PHONY: demo test test-slow test-all test-frameworks test-gpu coverage bench docs
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(VENV)/bin/distplug demo

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --numprocesses 2 -m "not slow and not exhaustive"

# Real launchers, pretrained models, compilers and other long tests.
test-slow: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --numprocesses 2 -m "slow and not exhaustive"

test-all: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --numprocesses 2

# These pull in torchvision, which needs PyPI's build of torch.
test-frameworks: $(VENV)/installed-test
	$(VENV)/bin/python -m pip install --quiet darts litdata pytorch-forecasting
	$(VENV)/bin/python -m pytest tests/libraries/test_frameworks.py

# One card is enough. GPUS=cuda:0-3 chooses those for the benchmarks. The summary has the failures, and the exit code.
test-gpu: $(VENV)/installed-test
	$(VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	rm -rf build/gpu
	-$(VENV)/bin/python -m pytest -m cuda --junitxml build/gpu/tests.xml
	-$(VENV)/bin/python -m benchmarks --devices $(GPUS) --out build/gpu
	$(VENV)/bin/python -m benchmarks.summary build/gpu

coverage: $(VENV)/installed-test
	$(VENV)/bin/python -m pip install --quiet "coverage>=7.13"
	rm -f .coverage .coverage.*
	$(VENV)/bin/coverage run -m pytest --numprocesses 2
	$(VENV)/bin/coverage combine --quiet
	$(VENV)/bin/coverage report

bench: $(VENV)/installed-bench
	$(VENV)/bin/python -m benchmarks

docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build

$(VENV)/installed-%: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@
