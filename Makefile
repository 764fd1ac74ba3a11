# `make run` and `make test` do their own set-up. PYTHON chooses the interpreter (3.11 to 3.13).
PYTHON ?= python3
JOBS ?= 2
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-slow test-all lint install image test-image

run: $(INSTALLED)
	$(BIN)/quantmill train=lsq

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(SELECT)

test-slow:
	$(MAKE) test SELECT="-m 'slow and not long'"

test-all:
	$(MAKE) test SELECT="-m ''"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# These need root, buildah and debootstrap. The two settings also work inside a container.
image test-image: export BUILDAH_ISOLATION ?= chroot
image test-image: export STORAGE_DRIVER ?= vfs

image:
	docker/build.sh

test-image: image
	docker/smoke-test.sh

# The stamp is written last, so that an installation which was cut short is taken up again.
# An older pip can take many minutes to order the packages of an environment that already holds most of them.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install 'pip>=25.3'
	$(BIN)/python -m pip install $(PIP_FLAGS) -c constraints.txt -e '.[dev]'
	touch $@
