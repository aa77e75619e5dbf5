# Each target sets up what it needs under .venv*/. Those environments import the checkout itself, so
# a change to a Python file needs no build, and a change to a C++ file recompiles that file.
PYTHON ?= python3
DEMO_ARGS ?=
PYTEST_ARGS ?=
SOAK_ROUNDS ?= 200
# Many tests mostly wait, for a timeout or a simulated stream, so several run at once.
PYTEST_JOBS ?= 3
PROCESSORS ?= aarch64 powerpc64le
BENCH_ARGS ?=
BENCH_PARTS := fit peers halves linearity crowded memory startup timeline buckets \
	network nodes threshold overlap horovod-layer session restart saving oneccl
BENCH_PLOT ?= build/allreduce.png
# For test-versions. Where one is empty, it takes the newest that fits.
TENSORFLOW ?=
KERAS ?=
PYTHON_VERSION ?= 3.11

PACKAGES := collectives devices plugins rankwise
# The distributions with Horovod's and BytePS's names.
LAYERS := compat compat/byteps
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find $(PACKAGES) -name '*.py' -o -name '*.cc' -o -name '*.h')
NATIVE = $(shell find $(PACKAGES) examples tests -name '*.cc' -o -name '*.h')
PYTEST = pytest --numprocesses $(PYTEST_JOBS) --dist worksteal
VERSIONS_VENV := .venv-tensorflow$(TENSORFLOW)-keras$(KERAS)-python$(PYTHON_VERSION)

export TF_CPP_MIN_LOG_LEVEL ?= 2
# Every rank of every test would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.DELETE_ON_ERROR:
.PHONY: demo lint format clean

demo: .venv/installed
	.venv/bin/rankwise run -n 2 .venv/bin/python examples/mnist.py $(DEMO_ARGS)

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	.venv/bin/lint-imports
	.venv/bin/mypy
	.venv/bin/mypy --config-file compat/pyproject.toml --cache-dir .mypy_cache/compat

format: .venv/dev
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(NATIVE)

clean:
	rm -rf .venv .venv-* build dist compat/dist $(LAYERS:%=%/build) $(LAYERS:%=%/*.egg-info)
	find $(PACKAGES) -name '*.so' -delete

# Tests ---------------------------------------------------------------------------------------------

.PHONY: test-unit test test-slow test-exhaustive test-oldest soak test-clusters cluster-tools test-cuda \
	test-vendor-libraries test-intel-emulation test-packaging test-versions test-horovod test-gpu \
	test-horovod-libraries test-equivalence test-processors cross-tools test-scale simgrid \
	ci-environments

test-unit: .venv/dev
	.venv/bin/pytest tests/unit --quiet $(PYTEST_ARGS)

test: .venv/dev
	.venv/bin/$(PYTEST) -m "not slow and not exhaustive" $(PYTEST_ARGS)

test-slow: .venv/dev
	.venv/bin/$(PYTEST) -m "slow and not exhaustive" $(PYTEST_ARGS)

# The rest of each matrix of cases. The simulated Gaudi needs the oldest TensorFlow.
test-exhaustive: .venv/dev .venv-oldest/installed
	.venv/bin/$(PYTEST) -m exhaustive $(PYTEST_ARGS)
	.venv-oldest/bin/$(PYTEST) -m "exhaustive and not once" $(PYTEST_ARGS)

# Distributed fit and evaluate against plain Keras, on both Keras versions. SEED chooses the draw.
test-equivalence: export EQUIVALENCE_SEED = $(SEED)
test-equivalence: .venv/dev .venv-oldest/installed
	.venv/bin/$(PYTEST) tests/jobs/test_equivalence.py $(PYTEST_ARGS)
	.venv-oldest/bin/$(PYTEST) tests/jobs/test_equivalence.py $(PYTEST_ARGS)

# On the oldest TensorFlow, Keras, NumPy and Python that Rankwise supports.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/$(PYTEST) -m "not once and not exhaustive" $(PYTEST_ARGS)

soak: .venv/dev
	SOAK_ROUNDS=$(SOAK_ROUNDS) .venv/bin/$(PYTEST) tests/soak $(PYTEST_ARGS)

# Under four MPI libraries, Slurm and ssh. As root, it installs Debian's packages for them.
test-clusters: .venv/dev cluster-tools
	.venv/bin/$(PYTEST) tests/clusters -m "not exhaustive" $(PYTEST_ARGS)

# Slurm's PMIx plugin loads libpmix.so, which only the -dev package has.
cluster-tools: .venv-site-mpi/installed .venv-openmpi/installed .venv-impi/installed
	scripts/install-debian-packages iproute2 openssh-client openssh-server openmpi-bin libpmix-dev \
		munge slurmctld slurmd slurm-client

# On the real CUDA builds of TensorFlow, over stand-ins for NVIDIA's libraries. It needs no GPU.
test-cuda: .venv-cuda/installed .venv-cuda-oldest/installed
	.venv-cuda/bin/pytest tests/cuda $(PYTEST_ARGS)
	.venv-cuda-oldest/bin/pytest tests/cuda -m "not once" $(PYTEST_ARGS)

# The core for Arm and Power, under an emulator.
test-processors: .venv/dev cross-tools
	for name in $(PROCESSORS); do CXX=$$name-linux-gnu-g++ \
		TESTS_EMULATOR="qemu-$$(echo $$name | sed s/powerpc/ppc/) -L /usr/$$name-linux-gnu" \
		.venv/bin/pytest tests/unit/test_kernels.py tests/processors $(PYTEST_ARGS) || exit; done

cross-tools:
	scripts/install-debian-packages $(PROCESSORS:%=g++-%-linux-gnu) qemu-user

# The core on a simulated cluster. As root, it installs Debian's SimGrid.
test-scale: .venv/dev simgrid
	.venv/bin/pytest tests/scale $(PYTEST_ARGS)

simgrid:
	scripts/install-debian-packages libsimgrid-dev

# Intel MPI and the mpich wheel overwrite each other's files, so each has an environment.
test-vendor-libraries: .venv-intel-mpi/installed .venv-vendors/installed
	.venv-intel-mpi/bin/pytest tests/vendor_libraries/intel_mpi $(PYTEST_ARGS)
	.venv-vendors/bin/pytest tests/vendor_libraries/mpich $(PYTEST_ARGS)

# Intel's real extension, on an OpenCL CPU device that poses as a GPU. It takes 5 GB.
test-intel-emulation: .venv-intel-emulation/shim
	.venv-intel-emulation/bin/pytest tests/intel_emulation $(PYTEST_ARGS)

# The real wheels. One test at a time, since they share an environment and a build uses every core.
test-packaging: .venv/dev dist/built compat/dist/built
	.venv/bin/pytest tests/packaging -m "not exhaustive" $(PYTEST_ARGS)

# .ci/run makes these while other tests run, since they mostly wait for the package index.
ci-environments: cluster-tools cross-tools simgrid .venv-oldest/installed .venv-cuda/installed \
	.venv-cuda-oldest/installed .venv-intel-mpi/installed .venv-vendors/installed

# A short part of the suites: make test-versions TENSORFLOW=2.16 KERAS=3.3 PYTHON_VERSION=3.12
test-versions: $(VERSIONS_VENV)/installed
	$(VERSIONS_VENV)/bin/pytest tests/packaging/check_versions.py $(PYTEST_ARGS)

# The same scripts on the real Horovod and on the layer. RECORD=1 renews what `make test` expects.
test-horovod: .venv/dev .venv-bench/horovod
	RECORD=$(RECORD) .venv/bin/pytest tests/compat/check_real_horovod.py $(PYTEST_ARGS)

# Libraries that reach into Horovod train on the real one and on the layer, to the same weights.
test-horovod-libraries: .venv/dev .venv-bench/horovod .venv-horovod-libraries/ready
	.venv/bin/pytest tests/compat/check_libraries.py $(PYTEST_ARGS)

# The kit holds Rankwise and pytest. Its stamp is named for the sources' checksum, because a copy
# to another machine may change the files' times.
GPU_KIT := .venv-gpu-kit
GPU_KIT_STAMP := $(GPU_KIT)/made-from-$(firstword $(shell cat $(sort $(SOURCES)) | cksum))

# On one real GPU, without TensorFlow. $(PYTHON) needs CuPy, JAX for CUDA and NCCL, and nothing is
# installed into it. It starts in another folder, since this one's packages would shadow the kit's.
test-gpu: gpu-kit
	cd tests && REQUIRE_GPU=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		PYTHONPATH="$(CURDIR)/$(GPU_KIT)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON)) -u -m pytest -v -s --tb=short \
		hardware/test_one_gpu.py $(PYTEST_ARGS)

# Benchmarks ----------------------------------------------------------------------------------------

.PHONY: bench bench-messages bench-scale $(BENCH_PARTS:%=bench-%)

# One part at a time, even under `make -j`.
bench: .venv-bench/horovod
	@for part in $(BENCH_PARTS) messages scale; do $(MAKE) --no-print-directory bench-$$part || exit; done

$(filter-out bench-nodes bench-oneccl bench-restart bench-saving,$(BENCH_PARTS:%=bench-%)): .venv-bench/horovod
$(BENCH_PARTS:%=bench-%): bench-%: .venv-bench/installed
	.venv-bench/bin/python benchmarks/$(subst -,_,$*).py $(PART_ARGS) $(BENCH_ARGS)

# The demo's environment has Keras 3, which Horovod cannot run.
bench-fit: .venv/installed
bench-peers: PART_ARGS = --plot $(BENCH_PLOT)

# It times nothing, and shares its programs with the tests.
bench-messages: .venv/dev .venv-openmpi/installed
	.venv/bin/python benchmarks/messages.py $(BENCH_ARGS)

bench-scale: .venv/dev simgrid
	cd tests && ../.venv/bin/python -m scale.table $(BENCH_ARGS)

# Builds --------------------------------------------------------------------------------------------

.PHONY: native gpu-kit

TOOLS := .venv-tools/ready
UV := .venv-tools/bin/uv
INSTALL := $(UV) pip install --quiet --constraint constraints.txt
WHEEL = $$(echo dist/rankwise-*.whl)
EDITABLE_WHEEL = $$(echo build/native/rankwise-*.whl)

$(TOOLS): constraints.txt
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --python .venv-tools --group build
	touch $@

# What `pip install --editable .` builds, but once for all environments. This wheel holds only the
# metadata and the path of the checkout. The libraries are written beside their Python packages.
build/native/built: pyproject.toml $(TOOLS)
	rm -f $(@D)/*.whl
	MAKEFLAGS= PATH="$(CURDIR)/.venv-tools/bin:$$PATH" .venv-tools/bin/python -c \
		'import scikit_build_core.build as b; b.build_editable("$(@D)", {"build-dir": "$(@D)"})'
	touch $@

# Ninja would take the jobserver of `make --jobs` from MAKEFLAGS, and find it closed.
native: build/native/built
	@MAKEFLAGS= .venv-tools/bin/ninja -C build/native --quiet

dist/built: $(SOURCES) $(TOOLS)
	rm -rf dist
	MAKEFLAGS= PATH="$(CURDIR)/.venv-tools/bin:$$PATH" \
		$(UV) build --quiet --wheel --no-build-isolation --python .venv-tools -C build-dir=build/wheel
	touch $@

compat/dist/built: $(LAYERS:%=%/pyproject.toml) $(TOOLS) \
		$(shell find compat/horovod compat/byteps/byteps -name '*.py')
	rm -rf compat/dist $(LAYERS:%=%/build)
	for layer in $(LAYERS); do \
		$(UV) build --quiet --wheel --python .venv-tools --out-dir $(@D) $$layer || exit; done
	touch $@

# For a GPU without a network, make this elsewhere and copy the folder along with the checkout.
gpu-kit: $(GPU_KIT_STAMP)

# It suits every Python from 3.10, because one rank never loads the compiled part of mpi4py.
# NumPy stays the one that CuPy and JAX came with.
$(GPU_KIT_STAMP):
	$(MAKE) dist/built
	rm -rf $(GPU_KIT)
	$(INSTALL) --python .venv-tools --python-version 3.10 --target $(GPU_KIT) "$(WHEEL)" pytest
	rm -rf $(GPU_KIT)/numpy* $(GPU_KIT)/bin
	touch $@

# Environments --------------------------------------------------------------------------------------

# .venv-NAME holds Rankwise and the dependency group NAME of pyproject.toml. These are the defaults,
# and the table after them has what differs.
ENV_PYTHON = .venv-tools/bin/python
ENV_PACKAGES = --group $(@D:.venv-%=%)
ENV_RANKWISE = $(EDITABLE_WHEEL)
ENV_EXTRAS = mpich
# Groups that are installed without their dependencies. pyproject.toml gives the reasons.
ENV_NO_DEPS =
# Importing these compiles the modules that ranks use, which is much faster than compiling them all.
ENV_IMPORTS = tensorflow, keras

python = "$$(scripts/find-python $(1))"
# A plain path starts faster than the import hook of setuptools.
EDITABLE_LAYERS := $(LAYERS:%=--editable %) \
	$(foreach name,horovod byteps,--config-settings-package rankwise-$(name):editable_mode=compat)

.venv/%: private ENV_EXTRAS = cpu
.venv/installed: private ENV_PACKAGES =
.venv/installed: private ENV_NO_DEPS = digits
.venv/dev: private ENV_EXTRAS = cpu,dev
.venv/dev: private ENV_PACKAGES = $(EDITABLE_LAYERS)
.venv/dev: private ENV_NO_DEPS = keras2
.venv/dev: private ENV_IMPORTS = pytest, tf_keras
.venv-oldest/%: private ENV_PYTHON = $(call python,3.10)
.venv-oldest/%: private ENV_PACKAGES = --group oldest $(EDITABLE_LAYERS)
.venv-oldest/%: private ENV_EXTRAS = mpich,plot
.venv-oldest/%: private ENV_NO_DEPS = digits
.venv-site-mpi/%: private ENV_EXTRAS =
.venv-openmpi/%: private ENV_EXTRAS =
.venv-impi/%: private ENV_EXTRAS =
.venv-cuda/%: private ENV_NO_DEPS = digits
.venv-cuda-oldest/%: private ENV_PYTHON = $(call python,3.10)
.venv-cuda-oldest/%: private ENV_NO_DEPS = digits
.venv-intel-mpi/%: private ENV_EXTRAS = oneccl
.venv-vendors/%: private ENV_PYTHON = $(call python,3.10)
.venv-vendors/%: private ENV_NO_DEPS = oneccl
.venv-intel-emulation/%: private ENV_PYTHON = $(call python,3.10)
.venv-intel-emulation/%: private ENV_EXTRAS = xpu,oneccl
.venv-intel-emulation/%: private ENV_IMPORTS = pytest
.venv-bench/%: private ENV_PYTHON = $(call python,3.11)
.venv-bench/%: private ENV_RANKWISE = $(WHEEL)
.venv-bench/%: private ENV_EXTRAS = mpich,plot
.venv-bench/%: private ENV_NO_DEPS = oneccl
$(VERSIONS_VENV)/%: private ENV_PYTHON = $(call python,$(PYTHON_VERSION))
$(VERSIONS_VENV)/%: private ENV_PACKAGES = \
	"tensorflow-cpu$(TENSORFLOW:%===%.*)" "keras$(KERAS:%===%.*)" pytest

define install_environment
	test -d $(@D) || $(UV) venv --quiet --python $(ENV_PYTHON) $(@D)
	$(INSTALL) --python $(@D) --reinstall-package rankwise \
		"$(ENV_RANKWISE)$(ENV_EXTRAS:%=[%])" $(ENV_PACKAGES)
	$(if $(ENV_NO_DEPS),$(INSTALL) --python $(@D) --no-deps $(ENV_NO_DEPS:%=--group %))
	TF_ENABLE_ONEDNN_OPTS=0 $(@D)/bin/python -I -c 'import $(ENV_IMPORTS)'
	touch $@
endef

%/installed: build/native/built | native
	$(install_environment)

# The tools for development go into the demo's environment.
.venv/dev: .venv/installed $(LAYERS:%=%/pyproject.toml)
	$(install_environment)

.venv-oldest/installed: $(LAYERS:%=%/pyproject.toml)

# The shim is built as the manual says, in an environment of its own with Intel's headers.
.venv-intel-emulation/shim: $(wildcard plugins/xpu/shim/*) | .venv-intel-emulation/installed
	MAKEFLAGS= $(INSTALL) --python $(@D) --reinstall-package rankwise-xpu-shim ./plugins/xpu/shim
	touch $@

# The benchmarks measure the wheel that users install.
.venv-bench/installed: dist/built

# A plain folder for PYTHONPATH, so that these packages do not change what the benchmarks measure.
.venv-horovod-libraries/ready: pyproject.toml | .venv-bench/installed
	rm -rf $(@D)
	$(UV) pip install --quiet --python .venv-bench --target $(@D) --group horovod-libraries-support
	$(UV) pip install --quiet --python .venv-bench --target $(@D) --group horovod-libraries --no-deps
	touch $@

# Horovod compiles against this TensorFlow and MPI, which takes minutes, so it is built only once.
.venv-bench/horovod: | .venv-bench/installed
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 \
		HOROVOD_WITHOUT_GLOO=1 $(INSTALL) --python $(@D) --no-build-isolation --group horovod
	touch $@
