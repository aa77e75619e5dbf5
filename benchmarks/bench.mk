# The benchmarks and their environment. The Makefile includes this.
BENCH_ARGS ?=
BENCH_JOB := MPIEXEC_TIMEOUT=600 .venv-bench/bin/rankwise run -n 2 .venv-bench/bin/python

.PHONY: bench

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/compare.py $(BENCH_ARGS)
	$(BENCH_JOB) benchmarks/memory.py
	$(BENCH_JOB) benchmarks/buckets.py

# Horovod compiles against this TensorFlow and MPI, which takes minutes, so it is built only once.
.venv-bench/horovod: | $(UV)
	$(UV) venv --quiet --clear --python "$$(scripts/find-python 3.11)" .venv-bench
	$(INSTALL) --python .venv-bench tensorflow-cpu==2.15.1 mpich 'setuptools<70' wheel 'cmake<4'
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 \
		HOROVOD_WITHOUT_GLOO=1 $(INSTALL) --python .venv-bench --no-build-isolation horovod==0.28.1
	touch $@

.venv-bench/installed: .venv-bench/horovod dist/built
	$(INSTALL) --python .venv-bench --reinstall-package rankwise "$(WHEEL)"
	touch $@
