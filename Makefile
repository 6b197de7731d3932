PYTHON ?= python3
BIN := .venv/bin
VELA_4 := .venv-vela4/bin/vela
VULKAN := .venv-vulkan
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo examples test test-system lint conformance npu-conformance opinfo fuzz npu-fuzz bench package-check

demo: .venv/.runtime
	$(BIN)/tosakit demo

# Installs what the scripts in examples/ need.
examples: .venv/.bench

test: lint $(VELA_4)
	OMP_NUM_THREADS=1 VELA_4=$(CURDIR)/$(VELA_4) $(BIN)/pytest -q -n auto -m "not system"

# These tests need the system packages that .ci/run installs.
test-system: .venv/.system $(VULKAN)/.ready
	OMP_NUM_THREADS=1 TOSAKIT_VULKAN=$(CURDIR)/$(VULKAN) $(BIN)/pytest -q -n auto -m system

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: .venv/.dev
	$(BIN)/python -m tests.tosa_ref.conformance $(SUITE)

npu-conformance: .venv/.dev
	$(BIN)/python -m tests.simulator.conformance $(SUITE) $(NPUS)

opinfo: .venv/.dev
	$(BIN)/python -m tests.opinfo_sweep $(or $(ARGS),--samples 5 --seeds 0 1 2)

fuzz: .venv/.dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m tests.tosa_ref.fuzz $(CORPUS) -max_total_time=900

# PEER=1 measures ExecuTorch too. SPEED=1 measures only how fast programs run.
bench: .venv/.bench $(if $(PEER),.venv-executorch/.ready)
	$(BIN)/python -m benchmarks.run $(if $(PEER),--peer .venv-executorch/bin/python) \
		$(if $(SPEED),--speed) $(MODELS)

# Installs the last commit as a user would, and runs it outside the checkout.
package-check: .venv/.runtime
	folder=$$(mktemp -d) && \
	$(BIN)/pip install -q --no-deps --target "$$folder/site" "git+file://$(CURDIR)" && \
	cd "$$folder" && PYTHONPATH=site site/bin/tosakit demo --html report.html && rm -r "$$folder"

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/.system: .venv/.dev
	$(BIN)/pip install -q -e ".[dev,executorch,vulkan]" executorch==1.5.1
	touch $@

# Software Vulkan, and a loader that is new enough for the ML extensions. Debian 12's is not.
$(VULKAN)/.ready:
	micromamba create -q -y -p $(CURDIR)/$(VULKAN) -c conda-forge --override-channels \
		mesa-lavapipe libvulkan-loader
	touch $@

# timm would bring torchvision, which the models do not need and which pins its own torch.
.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/pip install -q --no-deps timm
	touch $@

npu-fuzz: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.npu_fuzz --field-cases $(ARGS)

# The last Vela that reads TOSA 0.80 cannot share a venv with the current one.
$(VELA_4):
	$(PYTHON) -m venv .venv-vela4
	.venv-vela4/bin/pip install -q ethos-u-vela==4.1.0

.venv-executorch/.ready:
	$(PYTHON) -m venv .venv-executorch
	.venv-executorch/bin/pip install -q torch==2.13.0 "executorch[ethos-u]==1.5.1" \
		transformers scikit-image scikit-learn
	.venv-executorch/bin/pip install -q --no-deps timm
	touch $@
