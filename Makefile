# Each target makes its own environment. PIP_ARGS adds to the install, as in PIP_ARGS=torch==2.6.0.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test bench docs
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(VENV)/bin/distplug demo

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest --numprocesses 2

bench: $(VENV)/installed-bench
	$(VENV)/bin/python -m benchmarks

docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build

$(VENV)/installed-%: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@
