# The benchmarks and their environment. The Makefile includes this.
BENCH_ARGS ?=
BENCH_PARTS := peers fit halves linearity crowded memory startup timeline buckets \
	network threshold overlap horovod-layer
BENCH_PLOT ?= build/allreduce.png

.PHONY: bench $(BENCH_PARTS:%=bench-%)

# One part at a time, even under `make -j`.
bench: .venv-bench/installed
	@for part in $(BENCH_PARTS); do $(MAKE) --no-print-directory bench-$$part || exit; done

$(BENCH_PARTS:%=bench-%): bench-%: .venv-bench/installed
	.venv-bench/bin/python benchmarks/$(subst -,_,$*).py $(PART_ARGS) $(BENCH_ARGS)

bench-peers: | build
bench-peers: PART_ARGS = --plot $(BENCH_PLOT)

build:
	mkdir -p $@

# Horovod compiles against this TensorFlow and MPI, which takes minutes, so it is built only once.
.venv-bench/horovod: | $(UV)
	$(UV) venv --quiet --clear --python "$$(scripts/find-python 3.11)" .venv-bench
	$(INSTALL) --python .venv-bench tensorflow-cpu==2.15.1 mpich 'setuptools<70' wheel 'cmake<4'
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 \
		HOROVOD_WITHOUT_GLOO=1 $(INSTALL) --python .venv-bench --no-build-isolation horovod==0.28.1
	touch $@

# Without --no-deps, oneCCL would bring Intel MPI.
.venv-bench/installed: .venv-bench/horovod dist/built
	$(INSTALL) --python .venv-bench --reinstall-package rankwise "$(WHEEL)[plot]" \
		tensorflow-cpu==2.15.1 intel-sycl-rt==$(SYCL)
	$(INSTALL) --python .venv-bench --no-deps oneccl==$(ONECCL)
	touch $@
