PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every actor that starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# These start clusters or whole scripts, kill processes, or wait for samples.
SLOW_TESTS := tests/cluster tests/driver/test_recovery.py tests/driver/test_interrupts.py \
	tests/api/test_manual.py tests/cli/test_cli_run.py tests/cli/test_cli_tune.py tests/diagnosis/test_hotspots.py \
	tests/diagnosis/test_which_sample.py tests/actors/pipeline/test_light_start.py \
	tests/actors/pipeline/test_workers.py tests/actors/aggregator/test_aggregator_failures.py \
	tests/engine/streams/test_spared_calls.py tests/watching/test_dataloaders.py

# The tests that depend on the version of Ray, TensorBoard or protobuf, less those that need PyTorch or pyarrow.
OLDEST_TESTS := tests/actors tests/cli/test_cli_reading.py tests/driver/test_lifecycle.py tests/driver/test_recovery.py \
	tests/api/test_aggregator_calls.py tests/api/test_aggregator_with_iterators.py \
	tests/report/test_event_files.py tests/stats/test_histogram_reference.py \
	tests/formats/test_example_reference.py tests/formats/test_example_values.py \
	-k 'not ray_train'

# Installs the extra $(1) into the environment that holds the target.
define install_extra
test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -e '.[$(1)]'
endef

.PHONY: install run test test-slow test-oldest test-newest test-trainers lint

install: .venv/.installed .venv-oldest/.installed .venv-trainers/.installed

.venv/.installed: pyproject.toml
	$(call install_extra,dev)
	touch $@ .venv/.quickstart

.venv-oldest/.installed: pyproject.toml
	$(call install_extra,oldest)
	touch $@

# Python 3.14 and a CPU build of PyTorch for it come from conda-forge, so this needs micromamba.
.venv-newest/.installed: pyproject.toml
	test -x $(@D)/bin/python || micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) \
		--override-channels --channel conda-forge python=3.14 pip 'pytorch=*=cpu_generic*'
	$(call install_extra,tests)
	touch $@

.venv-trainers/.installed: pyproject.toml
	$(call install_extra,trainers)
	touch $@

# Only what the quickstart needs. The tests also need PyTorch, which is gigabytes on most Linux machines.
.venv/.quickstart: pyproject.toml
	$(call install_extra,quickstart)
	touch $@

run: .venv/.quickstart
	@$(BIN)/python examples/quickstart.py

test: .venv/.installed
	$(BIN)/python -m pytest -q $(addprefix --ignore ,$(SLOW_TESTS) tests/libraries)

test-slow: .venv/.installed
	$(BIN)/python -m pytest -q $(SLOW_TESTS)

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest -q $(OLDEST_TESTS)

test-newest: .venv-newest/.installed
	.venv-newest/bin/python -m pytest -q $(addprefix --ignore ,$(SLOW_TESTS) tests/libraries)

test-trainers: .venv-trainers/.installed
	.venv-trainers/bin/python -m pytest -q tests/libraries

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
