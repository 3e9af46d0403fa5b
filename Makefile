PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# Python compiles the modules that are used, once. That is a fraction of what pip would compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-lowest test-system other-versions lint reference bench-install clean-kernels kernels kernel-list bounds

# The whole flow on data/sample.jsonl. Add arguments like this: make run ARGS="--like bert"
run: .venv/run.installed
	$(BIN)/tokenmill run --workspace data/workspace $(ARGS)

test: kernels
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder -m 'not system and not slow' $(ARGS)

# The same tests under constraints-lowest.txt. Machine code is shared across versions of Numba, unless the cache differs.
test-lowest: other-versions
	TOKENMILL_KERNEL_CACHE=$(CURDIR)/.venv/lowest/kernels \
		$(MAKE) --old-file .venv/test.installed test BIN=.venv/lowest/bin

other-versions: .venv/others.installed

# These need Chromium, Slurm, llama.cpp and network namespaces, which .ci/run installs; or they take long.
test-system: other-versions
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'system or slow' $(ARGS)

reference: .venv/run.installed
	$(BIN)/python docs/write_keywords.py
	$(BIN)/python docs/write_reference.py

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

# Once, so that no test waits for the compiler. If the list is stale, the tests must still run: it is made from them.
kernels: .venv/test.installed
	-$(BIN)/tokenmill warm

# After the tests of a new kernel, or of new argument types, have run.
kernel-list: .venv/test.installed
	$(BIN)/python -m tests.write_kernel_list

# Numba checks no index unless it is told to, and then compiles each kernel anew.
bounds: .venv/test.installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --quiet -m kernel -p no:cacheprovider \
		$$(grep -rl 'mark\.kernel' tests --include='test_*.py')

bench-install: .venv/run.installed
	$(INSTALL) --editable '.[bench]'

clean-kernels:
	rm -rf "$${TOKENMILL_KERNEL_CACHE:-$${XDG_CACHE_HOME:-$$HOME/.cache}/tokenmill-kernels}"/cpython-*

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/run.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tokenmill and its dependencies into .venv. This takes a minute or two, once."
	@echo "The first run then compiles the kernels that it needs, which an editable install does not bring."
	$(INSTALL) --editable .
	touch $@

.venv/test.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing what the tests need into .venv. This takes a few minutes, once."
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[test]'
	touch .venv/run.installed $@

.venv/others.installed: .venv/test.installed constraints-lowest.txt .ci/install
	.ci/install
	touch $@
