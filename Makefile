# Each target works alone in a fresh clone. ARGS is passed on, as in `make test ARGS="-k grid"`.

# One environment outside the checkout serves every clone: it is several gigabytes.
VENV ?= $(HOME)/.cache/sensorcast/venv
BIN := $(VENV)/bin
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION) python3
RECENT := import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))

# The environment's `sensorcast` runs the clone that was installed last. These targets run this
# clone, even if another is installed meanwhile.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
# As pip does, so that installing works behind a company's proxy.
export UV_SYSTEM_CERTS ?= true

# Given as a requirement, the project is left alone when all is in place, so no network is needed.
install = echo "-e .$(1)" | "$(BIN)/uv" pip install --python "$(BIN)/python" --requirements -

.PHONY: help install demo test kafka bench pretrain lint generate environment

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.* ## /\1|/p' Makefile | awk -F'|' '{printf "make %-9s %s\n", $$1, $$2}'

install: environment ## Install the sensorcast command, and print how to reach it
	@$(call install)
	@echo 'To use the sensorcast command: . "$(BIN)/activate"'

demo: environment ## Run the whole pipeline on a simulated fleet
	@$(call install)
	"$(BIN)/sensorcast" demo $(ARGS)

test: environment ## Run the tests
	@$(call install,[dev])
	"$(BIN)/python" -m pytest --numprocesses 2 --dist loadfile $(ARGS)

kafka: ## Run one Apache Kafka node on 127.0.0.1:9092 (needs Java and Maven)
	@deploy/kafka/run

bench: environment ## Measure speed beside the baselines and peers
	@$(call install,[bench])
	"$(BIN)/python" -m benchmarks $(ARGS)

pretrain: environment ## Pretrain CARD on simulated data, and replace the package's weights
	@$(call install)
	"$(BIN)/python" -m stream.pretraining $(ARGS)

lint: environment ## Check style, types and the layers of imports
	@$(call install,[dev])
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

generate: environment ## Rewrite the config reference, the JSON Schemas and the dashboards
	@$(call install,[dev])
	"$(BIN)/python" docs/generate.py
	"$(BIN)/python" deploy/grafana/generate.py

# Made afresh if it is missing, was left half made, or its Python is too old or gone.
environment:
	@"$(BIN)/python" -c 'import uv; $(RECENT)' >/dev/null 2>&1 || { \
	    for python in $(PYTHON) none; do $$python -c '$(RECENT)' 2>/dev/null && break; done; \
	    [ $$python != none ] || { echo "Python $(VERSION) is needed: set PYTHON" >&2; exit 2; }; \
	    echo "Creating $(VENV)"; \
	    [ ! -f "$(VENV)/pyvenv.cfg" ] || rm -f "$(BIN)"/python*; \
	    $$python -m venv "$(VENV)" && "$(BIN)/python" -m pip install --quiet uv; }
