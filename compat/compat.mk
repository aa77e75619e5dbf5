# The Horovod layer, which is a distribution of its own. The Makefile includes this.
COMPAT_SOURCES := compat/pyproject.toml $(shell find compat/horovod -name '*.py')
COMPAT_INSTALL = $(INSTALL) --reinstall-package rankwise-horovod $$(echo compat/dist/*.whl)

.PHONY: lint-compat clean-compat test-horovod

test: .venv/compat
test-oldest: .venv-oldest/compat
lint: lint-compat
clean: clean-compat

lint-compat: .venv/dev
	.venv/bin/mypy --config-file compat/pyproject.toml --cache-dir .mypy_cache/compat

clean-compat:
	rm -rf compat/build compat/dist compat/*.egg-info

# The same scripts on the real Horovod and on the layer. RECORD=1 renews what `make test` expects.
test-horovod: .venv/dev .venv-bench/installed
	RECORD=$(RECORD) .venv/bin/pytest tests/compat/check_real_horovod.py $(PYTEST_ARGS)

compat/dist/built: $(COMPAT_SOURCES) | $(UV)
	rm -rf compat/build compat/dist
	$(UV) build --quiet --wheel --python .venv-tools compat
	touch $@

.venv/compat .venv-oldest/compat: %/compat: %/installed compat/dist/built
	$(COMPAT_INSTALL) --python $*
	touch $@
