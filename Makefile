PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip -q
INTERNAL := PYTHONPATH=internal $(BIN)/python -m

.PHONY: help demo test opencode floors lint golden chaos fuzz interop installs bench bundle clean

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.plain ## chat with an agent through the local cloud (ARGS=bot.py:answer)
	@$(BIN)/harness-runner chat $(ARGS)

test: $(VENV)/.dev ## run the tests (ARGS go to pytest)
	$(BIN)/python -m pytest -n 3 $(ARGS)

opencode: .tools/opencode-1.19.5 ## install the real agent that tests/test_opencode.py runs (needs npm)
.tools/opencode-%:
	npm install --silent --ignore-scripts --no-save --prefix .tools opencode-ai@$*
	@touch $@

# The oldest libraries that are supported, which are Ubuntu 22.04's. The tests that are left out
# need tools that do not install beside them.
FLOORS := requests==2.25.1 urllib3==1.26.5 websocket-client==1.2.3 pynacl==1.5.0 typing-extensions==4.1.0
floors: $(VENV)/.floors ## run the tests on the oldest libraries (give it a VENV of its own)
	$(BIN)/python -m pytest -n 3 --ignore tests/test_examples.py --ignore tests/test_chaos.py \
		--ignore tests/test_structure.py -k 'not official_client' $(ARGS)

lint: $(VENV)/.dev ## run ruff and strict mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

golden: $(VENV)/.dev ## rewrite testdata/golden from what the code sends; review the diff
	UPDATE_GOLDEN=1 $(BIN)/python -m pytest -q tests/test_wire.py tests/test_routes.py tests/test_contract.py tests/test_terminal_frames.py

chaos: $(VENV)/.dev ## check the guarantees over 10,000 operations under faults (ARGS=--help)
	$(INTERNAL) chaos $(ARGS)

fuzz: $(VENV)/.dev ## run atheris on each of our own parsers, for a minute each
	$(PIP) install atheris
	for target in terminal turns acp relay; do $(INTERNAL) fuzz $$target 60 || exit; done

interop: $(VENV)/.peer ## run the vendor's SDK against the local cloud (Python 3.11 or later)
	$(BIN)/python -m pytest tests/interop.py

installs: $(VENV)/.dev ## run the main job from a wheel, from git and from a bundle
	$(BIN)/python -m pytest tests/installs.py

bench: $(VENV)/.peer ## measure side by side with the vendor's SDK (Linux; ARGS=--help)
	$(INTERNAL) bench $(ARGS)

# To bundle for another machine: make bundle TARGET_PYTHON=3.8 TARGET_PLATFORM=manylinux2014_aarch64
BUNDLE ?= dist/bundle
TARGET := $(addprefix --python-version ,$(TARGET_PYTHON)) $(addprefix --platform ,$(TARGET_PLATFORM))
bundle: $(BIN)/python ## build dist/bundle, wheels that install with --no-index
	rm -rf build "$(BUNDLE)"/*.whl
	$(PIP) wheel --no-deps --wheel-dir "$(BUNDLE)" .
	$(PIP) download --only-binary :all: $(TARGET) --dest "$(BUNDLE)" "$(BUNDLE)"/*.whl
	@echo "On the other machine: python -m pip install --no-index $(BUNDLE)/*.whl"

clean: ## remove the virtual environments and build output
	rm -rf .tools .venv .venv-* build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

# Runs a command, and shows its output only if it fails.
QUIETLY = @out=$$($(1) 2>&1) || { printf '%s\n' "$$out" >&2; exit 1; }

$(BIN)/python:
	@echo "Setting up $(VENV), once" >&2
	$(call QUIETLY,$(PYTHON) -m venv $(VENV))
	$(call QUIETLY,$(PIP) install --upgrade pip)

$(VENV)/.plain: setup.cfg | $(BIN)/python
	$(call QUIETLY,$(PIP) install -e .)
	@touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(call QUIETLY,$(PIP) install -e '.[dev]' $(PINS))
	@touch $@ $(VENV)/.plain

$(VENV)/.floors: setup.cfg | $(BIN)/python
	$(call QUIETLY,$(PIP) install -e '.[local]' $(FLOORS) pytest pytest-xdist responses flask \
		gevent gunicorn prometheus-client pyopenssl==21.0.0 cryptography==3.4.8 rfc8785)
	@touch $@

# Without sniffio, httpx retries a failing import on every call and the peer is twice as slow.
$(VENV)/.peer: $(VENV)/.dev
	$(call QUIETLY,$(PIP) install beeos-cloud-harness-sdk==1.0.0 sniffio)
	@touch $@
