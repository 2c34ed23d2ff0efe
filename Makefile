# `make demo` and `make test` each install what they need into .venv first.

PYTHON ?= $(firstword $(foreach name,python3.11 python3 python,$(shell \
	$(name) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null && echo $(name))))
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt
# A command prefix for the tests, such as one that takes the network away.
SANDBOX ?=

.PHONY: demo test test-slow test-all lint venv bench constraints clean

demo: .venv/.demo
	$(BIN)/python examples/flights.py demo
	$(BIN)/estrata run demo/flights.yaml --job-dir demo/run

test: .venv/.test
	$(SANDBOX) $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# Everything that `make test` leaves out: clusters, engines and the public data. Many of these
# wait for a role or a bucket, so three run on two cores.
test-slow: .venv/.all .venv/newest-tensorflow/.ready .venv/jupyter/.ready
	$(SANDBOX) $(BIN)/pytest -n 3 --dist worksteal -m slow

test-all: test test-slow

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

venv: .venv/.all

bench: .venv/.all
	$(BIN)/python -m benchmarks $(BENCH)

constraints: $(BIN)/uv
	echo '# Every version that `make venv` installs. `make constraints` writes this file.' > constraints.new
	$(BIN)/uv pip compile --quiet setup.py --extra all --no-header --no-annotate >> constraints.new
	mv constraints.new constraints.txt

clean:
	rm -rf .venv demo build dist *.egg-info

$(BIN)/uv:
	@$(or $(PYTHON),false) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' || { \
		echo "This needs Python 3.11: TensorFlow 2.15, the last with Estimator, has no build for 3.12 or later."; \
		echo "Get it with 'uv python install 3.11', 'pyenv install 3.11' or your package manager,"; \
		echo "then run: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# Exports must also load in the TensorFlow of today, which cannot share our environment.
.venv/newest-tensorflow/.ready: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python tensorflow
	touch $@

# Apart, because every process that imports Beam would import IPython too.
.venv/jupyter/.ready: constraints.txt | $(BIN)/uv
	$(INSTALL) --target $(@D) ipykernel nbclient
	touch $@

.venv/.%: setup.py constraints.txt | $(BIN)/uv
	@echo "Installing estrata[$*] into .venv"
	$(INSTALL) -e ".[$*]"
	touch $@
