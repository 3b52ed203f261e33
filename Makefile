PYTHON ?= python3
VENV ?= .venv
CONSUMERS ?= $(VENV)-consumers
SERVICES ?= $(VENV)-services
BIN = $(VENV)/bin

.PHONY: demo test test-consumers services test-scale lint docs images dev

demo: $(VENV)/core.installed
	$(BIN)/gtpipe convert sample_data/solo demo/data --overwrite
	$(BIN)/gtpipe process demo/data demo/small --pipeline examples/feed.toml --overwrite
	$(BIN)/gtpipe info demo/small
	$(BIN)/python examples/read_back.py demo/small
	$(BIN)/gtpipe preview demo/small demo/preview.png --row 1

test: dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal

# Ultralytics, torchvision and Chromium (on PATH) read what gtpipe writes. They take several GB.
test-consumers: $(CONSUMERS)/installed
	$(CONSUMERS)/bin/python -m pytest -q tests/consumers/test_*.py

# SeaweedFS, which is an S3 server, and the cloud and ray extras. It needs micromamba.
services: $(SERVICES)/bin/weed $(VENV)/services.installed

test-scale: services
	PATH="$(abspath $(SERVICES))/bin:$$PATH" tests/scale/loopback-only $(BIN)/python -m pytest -q tests/scale/test_*.py

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/torch.installed
	for page in docs/*_page.py; do $(BIN)/python $$page || exit; done

images: $(VENV)/torch.installed
	$(BIN)/python docs/make_images.py

dev: $(VENV)/dev.installed

$(VENV)/core.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/dev.installed: $(VENV)/core.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@

$(VENV)/torch.installed: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[torch]"
	touch $@

$(VENV)/services.installed: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[cloud,ray]"
	touch $@

$(SERVICES)/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath $(SERVICES)) --channel conda-forge "seaweedfs>=4.18"

$(CONSUMERS)/installed: pyproject.toml
	$(PYTHON) -m venv $(CONSUMERS)
	$(CONSUMERS)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[consumers]"
	touch $@
