PYTHON ?= python3
BIN := .venv/bin
IN_VENV := PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: demo test lab lint setup pycuda wheels gpu-check

## Run the tour, and print its results.
demo: setup
	$(IN_VENV) jupyter nbconvert --log-level WARN --execute --to markdown --stdout \
		--KernelManager.transport_encryption=auto \
		--NbConvertBase.display_data_priority text/plain notebooks/*tour.ipynb

## Run the tests and the notebooks. Those that need PyCUDA skip if it cannot be built, except in CI.
test: setup pycuda
	$(IN_VENV) pytest --numprocesses auto --maxprocesses 8 --dist worksteal --durations 10
	$(IN_VENV) pytest --numprocesses auto --maxprocesses 8 --dist loadscope --nbval notebooks

lab: setup
	$(IN_VENV) jupyter lab notebooks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[test]'
	touch $@

pycuda: setup
	@$(BIN)/python -m pip show --quiet pycuda 2>/dev/null \
		|| { wheel=$$(.ci/build-pycuda $(BIN)/python) \
			&& $(BIN)/python -m pip install --quiet --disable-pip-version-check "$$wheel"; } \
		|| { echo "PyCUDA could not be built."; test "$$CI" != true; }

## On a GPU host: all parts, or those in PARTS. It uses the host's own Python, which has the peers.
gpu-check:
	.ci/gpu-check $(PYTHON) $(PARTS)

## For a GPU host with no network: gather what gpu-check needs into .build/wheels, to carry there.
wheels:
	.ci/gather-wheels $(PYTHON)
