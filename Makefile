# Every target sets up what it needs. Only Python 3.14+ and make have to be there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest $(ARGS)
# Many tests mostly wait, for a link's timers or for another process, so a core can serve several.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(3 * os.cpu_count(), 16))')
IN_PARALLEL = --numprocesses $(WORKERS) --dist worksteal

.PHONY: setup demo test test-long test-pico test-pico-w test-32bit test-cluster test-browser
.PHONY: test-fleet test-month power-cuts fuzz lint bench bench-pico-w
.PHONY: test-services test-home-assistant

setup: .venv/installed
	@$(BIN)/python -m midge_host.sim.runtimes

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Midge needs Python 3.14+")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/runnable

# The demo needs none of the developers' tools, and starts sooner without them.
.venv/runnable: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --editable .
	@touch $@

demo: .venv/runnable
	@$(BIN)/midge demo

test: setup
	$(PYTEST) $(IN_PARALLEL)

test-long: setup
	$(PYTEST) -m long

test-pico: setup
	$(BIN)/python -m tools.pico.install
	$(PYTEST) -m pico

test-pico-w: setup
	$(BIN)/python -m tools.pico.install pico-w
	$(PYTEST) --numprocesses 2 --dist worksteal -m pico_w

test-32bit: setup
	port=$$($(BIN)/python -m tools.unix32) && MIDGE_MICROPYTHON=$$port \
	$(PYTEST) $(IN_PARALLEL) -m "not (long or fleet or pico or pico_w or cluster or services or home_assistant or browser or month)"

test-fleet: setup
	$(PYTEST) $(IN_PARALLEL) -m fleet

test-cluster: setup
	$(PYTEST) -m cluster

# These mostly wait for the client's timers, so many run side by side.
test-services: setup
	$(PYTEST) --numprocesses 16 --dist worksteal -m services tests/services

# Home Assistant runs in a network namespace that has only loopback.
test-home-assistant: setup
	$(BIN)/python -m tools.home_assistant
	unshare --net --map-root-user sh -c \
	'ip link set lo up && $(PYTEST) --numprocesses 3 -m home_assistant tests/home_assistant'

test-month: setup
	$(PYTEST) --numprocesses auto -m month

test-browser: setup
	$(PYTEST) -n 3 -m browser tests/health/test_page.py

power-cuts: setup
	$(BIN)/python -m tools.flash.sweep --cuts 1000000 $(ARGS)

fuzz: setup
	$(INSTALL) --editable ".[fuzz]"
	$(BIN)/python -m tools.fuzz $(ARGS)

.venv/stubs/%: | .venv/installed
	$(INSTALL) --target $@ "micropython-$*-stubs==1.29.*"

lint: .venv/installed .venv/stubs/esp32 .venv/stubs/rp2
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	STUBS=.venv/stubs/esp32 $(BIN)/mypy --config-file .ci/mypy-firmware.ini
	STUBS=.venv/stubs/rp2 $(BIN)/mypy --config-file .ci/mypy-firmware.ini

bench: setup
	$(BIN)/python -m tools.bench $(ARGS)

bench-pico-w: setup
	$(BIN)/python -m tools.pico.install pico-w
	$(BIN)/python -m tests.pico_w.figures
