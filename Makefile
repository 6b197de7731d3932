ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
endif
BIN := .venv/$(SCRIPTS)
OLD_VELA := .venv-vela4/$(SCRIPTS)/vela
VULKAN := .venv-vulkan
AARCH64 := .venv-aarch64
export PATH := $(CURDIR)/$(BIN)$(if $(findstring ;,$(PATH)),;,:)$(PATH)

.PHONY: demo examples test test-system test-arm lint conformance npu-conformance opinfo fuzz \
	npu-fuzz npu-witnesses bench install-check python-version

demo: .venv/.runtime
	$(BIN)/tosakit demo

# Installs what the scripts in examples/ need.
examples: .venv/.bench

test: lint $(OLD_VELA)
	OMP_NUM_THREADS=1 VELA_4=$(CURDIR)/$(OLD_VELA) $(BIN)/pytest -q -n auto -m "not system"

# These tests need the system packages that .ci/run installs.
test-system: .venv/.system $(VULKAN)/.ready $(AARCH64)/.ready
	OMP_NUM_THREADS=1 TOSAKIT_VULKAN=$(CURDIR)/$(VULKAN) $(BIN)/pytest -q -n auto -m system

# Only the tests of the interpreter on emulated Arm processors. They need qemu-user-static.
test-arm: .venv/.dev $(AARCH64)/.ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto -m system tests/tosa_ref/test_processors.py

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
bench: .venv/.bench $(if $(MODELS),,.venv/.vgf) $(if $(PEER),.venv-executorch/.ready)
	$(BIN)/python -m benchmarks.run $(if $(PEER),--peer .venv-executorch/$(SCRIPTS)/python) \
		$(if $(SPEED),--speed) $(MODELS)
	$(if $(MODELS),,$(BIN)/python -m benchmarks.cortex_m)
	$(if $(MODELS),,$(BIN)/python -m benchmarks.interfaces)

install-check: python-version
	PYTHON="$(PYTHON)" .ci/install-check

python-version:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit( \
		'tosakit needs Python 3.11 or later, but $(PYTHON) is %d.%d. ' % sys.version_info[:2] \
		+ 'Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12')"

.venv/.runtime: pyproject.toml | python-version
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

# Python for Arm Linux, with its C library and this environment's versions of what tosa_ref needs.
$(AARCH64)/.ready: .venv/.dev
	rm -rf $(AARCH64)
	micromamba create -q -y -p $(CURDIR)/$(AARCH64) -c conda-forge --override-channels \
		--platform linux-aarch64 python=3.12 "sysroot_linux-aarch64>=2.28"
	$(BIN)/pip install -q --target $(AARCH64)/lib/python3.12/site-packages --no-compile \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--python-version 3.12 --only-binary :all: \
		$$($(BIN)/pip freeze | grep -iE '^(numpy|llvmlite|flatbuffers|ml.dtypes|pytest)==')
	touch $@

# timm would bring torchvision, which the models do not need and which pins its own torch.
.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/pip install -q --no-deps timm
	touch $@

# Arm's model converter, which benchmarks.interfaces needs to time to_vgf.
.venv/.vgf: .venv/.dev
	$(BIN)/pip install -q -e ".[dev,vgf]"
	touch $@

npu-witnesses: .venv/.dev
	$(BIN)/python -m tests.simulator.witnesses $(FOLDER)

npu-fuzz: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.npu_fuzz --field-cases $(ARGS)

# The last Vela that reads TOSA 0.80 cannot share a venv with the current one.
$(OLD_VELA):
	$(PYTHON) -m venv .venv-vela4
	.venv-vela4/$(SCRIPTS)/pip install -q ethos-u-vela==4.1.0

.venv-executorch/.ready:
	$(PYTHON) -m venv .venv-executorch
	.venv-executorch/$(SCRIPTS)/pip install -q torch==2.15.0 "executorch[ethos-u]==1.6.0" \
		transformers scikit-image scikit-learn
	.venv-executorch/$(SCRIPTS)/pip install -q --no-deps timm
	touch $@
