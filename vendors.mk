# Tests against the vendors' real libraries. The Makefile includes this.
# The oneCCL of the `oneccl` extra, and the SYCL runtime that it and Intel's extension link.
ONECCL := 2021.17.2
SYCL := 2025.3.3

.PHONY: test-vendor-libraries

# Intel MPI and the mpich wheel overwrite each other's files, so each has an environment.
test-vendor-libraries: .venv-intel-mpi/installed .venv-vendors/installed
	.venv-intel-mpi/bin/pytest tests/vendor_libraries/intel_mpi $(PYTEST_ARGS)
	.venv-vendors/bin/pytest tests/vendor_libraries/mpich $(PYTEST_ARGS)

.venv-intel-mpi/installed: dist/built constraints.txt vendors.mk
	test -d $(@D) || $(UV) venv --quiet --python .venv-tools/bin/python $(@D)
	$(INSTALL) --python $(@D) --reinstall-package rankwise \
		"$(WHEEL)[oneccl]" tensorflow-cpu pytest
	touch $@

# Without --no-deps, oneCCL would bring Intel MPI. The CUDA wheels hold headers for nccl.h.
.venv-vendors/installed: dist/built constraints.txt vendors.mk
	test -d $(@D) || $(UV) venv --quiet --python "$$(scripts/find-python 3.10)" $(@D)
	$(INSTALL) --python $(@D) --reinstall-package rankwise \
		"$(WHEEL)[mpich]" tensorflow-cpu==2.15.0 pytest intel-sycl-rt==$(SYCL) \
		nvidia-nccl-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12
	$(INSTALL) --python $(@D) --no-deps oneccl==$(ONECCL) oneccl-devel==$(ONECCL)
	touch $@

.PHONY: test-intel-emulation

# Intel's real extension, on an OpenCL CPU device that poses as a GPU. It takes 5 GB.
test-intel-emulation: .venv-intel-emulation/installed
	.venv-intel-emulation/bin/pytest tests/intel_emulation $(PYTEST_ARGS)

.venv-intel-emulation/installed: dist/built constraints.txt vendors.mk
	test -d $(@D) || $(UV) venv --quiet --python "$$(scripts/find-python 3.10)" $(@D)
	$(INSTALL) --python $(@D) --reinstall-package rankwise "$(WHEEL)[xpu,oneccl]" pytest \
		intel-opencl-rt==$(SYCL)
	touch $@
