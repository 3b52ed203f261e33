PYTHON ?= python3
VENV ?= .venv
CONSUMERS ?= $(VENV)-consumers
SERVICES ?= $(VENV)-services
FLOORS ?= $(VENV)-floors
WINDOWS ?= $(VENV)-windows
EXPECTED ?= $(VENV)-expected
GPU_EXTRA ?= gpu
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-consumers services test-scale test-gpu test-floors test-windows environments expected lint docs images dev

demo: $(VENV)/core.installed
	$(BIN)/gtpipe convert sample_data/solo demo/data --overwrite
	$(BIN)/gtpipe process demo/data demo/small --pipeline examples/feed.toml --overwrite
	$(BIN)/gtpipe info demo/small
	$(BIN)/python examples/read_back.py demo/small
	$(BIN)/gtpipe preview demo/small demo/preview.png --row 1

test: dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow"

# The rest of the suite: it starts processes, installs gtpipe, runs the docs and ONNX's cases, and compiles CUDA.
test-slow: dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m slow

# Ultralytics, torchvision, TrackEval and Chromium (on PATH) read what gtpipe writes. They take several GB.
test-consumers: $(CONSUMERS)/installed
	$(CONSUMERS)/bin/python -m pytest -q tests/consumers/test_*.py

# SeaweedFS, which is an S3 server, and the cloud and ray extras. It needs micromamba.
services: $(SERVICES)/bin/weed $(VENV)/services.installed

test-scale: services
	PATH="$(abspath $(SERVICES))/bin:$$PATH" tests/scale/loopback-only $(BIN)/python -m pytest -q tests/scale/test_*.py

# The first command fails without a usable GPU, where the tests would only be skipped.
test-gpu: $(VENV)/$(GPU_EXTRA).cuda
	$(BIN)/gtpipe process sample_data/solo demo/gpu --pipeline examples/feed.toml --backend gpu --overwrite
	$(BIN)/python -m pytest -q -k "gpu or cuda"

# The oldest libraries that pyproject.toml allows. It needs micromamba.
test-floors: $(FLOORS)/installed $(SERVICES)/bin/weed expected
	PATH="$(abspath $(SERVICES))/bin:$$PATH" GTPIPE_EXPECTED=$(abspath $(EXPECTED)) GTPIPE_CACHE_DIR=$(abspath $(FLOORS))/kernels \
		tests/scale/loopback-only $(FLOORS)/bin/python -m pytest -q @tests/floors/tests.txt

# Windows's Python and wheels, under Wine. It needs micromamba, Wine and MinGW's linker.
test-windows: $(WINDOWS)/installed expected
	tests/windows/install $(WINDOWS)
	GTPIPE_EXPECTED=$(abspath $(EXPECTED)) tests/windows/python $(WINDOWS) -P -m pytest -q @tests/windows/tests.txt

environments: $(FLOORS)/installed $(WINDOWS)/installed

# The results that the two above compare theirs with.
expected: dev
	rm -rf $(EXPECTED)
	$(BIN)/python tests/same_results.py $(EXPECTED)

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

$(VENV)/%.cuda: $(VENV)/dev.installed
	@nvidia-smi --list-gpus || { echo "There is no NVIDIA GPU here, or no driver for it." >&2; exit 1; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*,torch]"
	touch $@

$(FLOORS)/installed: tests/floors/setup $(VENV)/dev.installed
	PATH="$(abspath $(BIN)):$$PATH" $< $(FLOORS)
	touch $@

$(WINDOWS)/installed: tests/windows/setup $(VENV)/dev.installed
	PATH="$(abspath $(BIN)):$$PATH" $< $(WINDOWS)
	touch $@

$(SERVICES)/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath $(SERVICES)) --channel conda-forge "seaweedfs>=4.18"

$(CONSUMERS)/installed: pyproject.toml
	$(PYTHON) -m venv $(CONSUMERS)
	$(CONSUMERS)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[consumers]"
	touch $@
