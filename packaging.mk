# The distributions as users install them. The Makefile includes this.
# For test-versions. Where one is empty, it takes the newest that fits.
TENSORFLOW ?=
KERAS ?=
PYTHON_VERSION ?= 3.11
VERSIONS_VENV := .venv-tensorflow$(TENSORFLOW)-keras$(KERAS)-python$(PYTHON_VERSION)

.PHONY: test-packaging test-versions

# One test at a time, since they share an environment and each build uses every core.
test-packaging: .venv/dev compat/dist/built
	.venv/bin/pytest tests/packaging $(PYTEST_ARGS)

# A short part of the suites: make test-versions TENSORFLOW=2.16 KERAS=3.3 PYTHON_VERSION=3.12
test-versions: $(VERSIONS_VENV)/installed
	$(VERSIONS_VENV)/bin/pytest tests/packaging/check_versions.py $(PYTEST_ARGS)

$(VERSIONS_VENV)/installed: dist/built constraints.txt packaging.mk
	test -d $(@D) || $(UV) venv --quiet --python "$$(scripts/find-python $(PYTHON_VERSION))" $(@D)
	$(INSTALL) --no-compile-bytecode --python $(@D) --reinstall-package rankwise \
		"$(WHEEL)[mpich]" "tensorflow-cpu$(TENSORFLOW:%===%.*)" "keras$(KERAS:%===%.*)" pytest
	touch $@
