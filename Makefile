# `make demo` and `make test` each install what they need into .venv first.

PYTHON ?= python3
BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
INSTALL := $(UV_INSTALL) --python $(BIN)/python -c constraints.txt
# Stock Estimator and the earlier releases run here, to be compared with.
OLD := .venv/tensorflow-2.15
# The real TensorFlow 1, which `--tf1` is compared with. It needs Python 3.7, and uv has none.
TF1 := .venv/tensorflow-1.15
PYTHON_3_7 ?= python3.7
# A command prefix for the tests, such as one that takes the network away.
SANDBOX ?=
PYTEST := --dist worksteal --durations 15

.PHONY: demo test test-slow test-2.15 test-install test-all lint venv environments bench constraints clean

demo: .venv/.demo
	$(BIN)/python examples/flights.py demo
	$(BIN)/estrata run demo/flights.yaml --job-dir demo/run

test: .venv/.test
	$(SANDBOX) $(BIN)/pytest -n 2 $(PYTEST) -m "not slow"

# Everything that `make test` leaves out: clusters, engines and the public data. Many of these
# wait for a role or a bucket, so three run on two cores.
test-slow: environments
	$(SANDBOX) $(BIN)/pytest -n 3 $(PYTEST) -m "slow and not index"

# It installs from the package index, so it cannot do without the network.
test-install: .venv/.test $(OLD)/.ready
	$(BIN)/pytest -m index

test-2.15: $(OLD)/.ready
	$(SANDBOX) $(OLD)/bin/pytest -n 2 $(PYTEST) -m every_tensorflow

test-all: test test-slow test-2.15 test-install

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

venv: .venv/.all

environments: .venv/.all $(OLD)/.ready $(TF1)/.ready .venv/jupyter/.ready

bench: .venv/.all
	$(BIN)/python -m benchmarks $(BENCH)

constraints: $(BIN)/uv
	echo '# Every version that `make` installs, by Python. `make constraints` writes this file.' > constraints.new
	$(BIN)/uv pip compile --quiet setup.py --extra all --no-header --no-annotate \
		--universal --python-version 3.10 >> constraints.new
	mv constraints.new constraints.txt

clean:
	rm -rf .venv demo build dist *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# Python 3.10 gets TensorFlow 2.15. uv fetches that Python if none is on the path.
$(OLD)/.ready: setup.py constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --seed --python 3.10 $(@D)
	$(UV_INSTALL) --python $(@D)/bin/python -c constraints.txt -e ".[test,search,mlflow]"
	touch $@

$(TF1)/.ready: | $(BIN)/uv
	$(PYTHON_3_7) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --only-binary grpcio,h5py,numpy,pandas \
		tensorflow==1.15.5 'protobuf<3.21' pandas
	touch $@

# Apart, because every process that imports Beam would import IPython too.
.venv/jupyter/.ready: constraints.txt | $(BIN)/uv
	$(INSTALL) --target $(@D) ipykernel nbclient
	touch $@

.venv/.%: setup.py constraints.txt | $(BIN)/uv
	@echo "Installing estrata[$*] into .venv"
	$(INSTALL) -e ".[$*]"
	touch $@
