# Every target sets up what it needs. docs/development.md has the details.

PYTHON =
ARGS =
# Each chosen Python gets an environment of its own, so that switching costs nothing.
VENV := .venv$(if $(PYTHON),-$(shell "$(PYTHON)" -V 2>/dev/null | cut -d' ' -f2 | cut -d. -f1,2))
BIN := $(VENV)/bin
SETUP := PYTHON="$(PYTHON)" VENV="$(VENV)" scripts/setup.sh
# These stages run side by side, so they keep no shared cache, and load no plugin that they can spare.
WIRE := $(BIN)/pytest -p no:cacheprovider -p no:xdist -p no:hypothesispytest
PACKETS := tests/lab tests/agent
# Under emulation, importing the other modules would take minutes. The last leaves the switch busy.
SMOKE := tests/lab/test_packets.py tests/agent/test_uplinks.py tests/agent/test_flows.py

# What one stage compiles, the slower ones after it should not compile again.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory
.PHONY: help demo test soak bench setup lint test-native test-kernels test-linuxbridge test-kernel-ovs test-compat

help:
	@echo 'Each target installs what it needs, and uses sudo only for packages and namespaces.'
	@echo
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "  make %-18s%s\n", $$1, $$2 }'
	@echo
	@echo '  PYTHON=python3.13      use this interpreter'
	@echo '  ARGS="..."             pass arguments to the demo, one test stage, the soak or the benchmarks'

demo: ## build a small cloud, show real packets, clean up
	@$(SETUP) demo
	@scripts/as-root.sh $(BIN)/quantum lab demo $(ARGS)

test: setup ## lint, then test-native
	@$(MAKE) lint
	@$(MAKE) test-native

test-kernels: setup ## test-linuxbridge and test-kernel-ovs, side by side
	@echo 'Running test-linuxbridge and test-kernel-ovs together. Each prints when it ends.'
	@$(MAKE) --jobs=2 --output-sync=target test-linuxbridge test-kernel-ovs

# Four at a time even on two cores, as packet tests spend much of their time waiting.
test-native: setup ## every test, with Open vSwitch on its userspace datapath
	scripts/as-root.sh $(BIN)/pytest -n 4 --dist worksteal --datapath=netdev $(ARGS)

test-linuxbridge: setup ## the packet tests on Linux bridges
	scripts/as-root.sh $(WIRE) $(PACKETS) -m "wire and not vlans" --switch linuxbridge $(ARGS)
	scripts/with-module.sh 8021q $(WIRE) $(PACKETS) -m "wire and (vlans or smoke)" --switch linuxbridge $(ARGS)

test-kernel-ovs: setup ## the main packet tests on Open vSwitch's kernel datapath
	scripts/with-module.sh openvswitch $(WIRE) $(SMOKE) -m smoke --switch ovs --datapath system $(ARGS)

test-compat: ## other people's clients and test suites, against Quantum
	@$(SETUP) compat
	scripts/as-root.sh $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --datapath=netdev tests/compat $(ARGS)

soak: setup ## random calls and faults in a lab, for ten minutes on each switch
	scripts/as-root.sh $(BIN)/pytest -s --datapath=netdev tests/soak/test_soak.py $(or $(ARGS),--minutes 10)

lint: ## check style, types, import rules and shell scripts
	@$(SETUP) lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck --external-sources .ci/run scripts/*.sh benchmarks/*.sh quantum/lab/*.sh

bench: ## measure the API beside real Neutron, new taps, failover, filters and why
	@$(SETUP) bench
	$(BIN)/python -m benchmarks $(ARGS)

setup: ## install everything that the tests need, and run nothing
	@$(SETUP) test
