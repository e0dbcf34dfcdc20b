PYTHON ?= python3
BIN := .venv/bin

define install_extra
test -x $(BIN)/python || $(PYTHON) -m venv .venv
$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[$(1)]'
endef

.PHONY: install run test lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(call install_extra,dev)
	touch $@ .venv/.quickstart

# Only what the quickstart needs. The tests also need PyTorch, which is gigabytes on most Linux machines.
.venv/.quickstart: pyproject.toml
	$(call install_extra,quickstart)
	touch $@

run: .venv/.quickstart
	@$(BIN)/python examples/quickstart.py

test: install
	$(BIN)/python -m pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
