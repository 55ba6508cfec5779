PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip -q
INTERNAL := PYTHONPATH=internal $(BIN)/python -m

.PHONY: help demo test opencode errbot agents node22 floors lint golden surface chaos fuzz windows interop installs bench bundle zipapp clean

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

# Errbot pins its libraries to one version each, so it has an environment of its own.
errbot: .tools/errbot-6.2.1 ## install the bot framework that tests/test_errbot.py runs
.tools/errbot-%:
	$(PYTHON) -m venv .tools/errbot
	$(call QUIETLY,.tools/errbot/bin/pip install errbot==$* pynacl websocket-client typing-extensions)
	@touch $@

AGENTS := .tools/gemini-cli-0.72.0 .tools/claude-agent-acp-0.49.0 .tools/codex-acp-2.13.0
NPM_INSTALL := npm install --silent --ignore-scripts --no-save --prefix
agents: node22 opencode $(AGENTS) $(VENV)/.dev ## run one matrix on four real coding agents (Linux, Node 22)
	unshare -rn sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/python -m pytest -n 4 -rP tests/real_agents.py $(ARGS)
node22:
	@node -e 'process.exit(+(parseInt(process.versions.node) < 22))' 2>/dev/null || \
		{ echo "The agents need Node 22 or later. Found: $$(node --version 2>/dev/null || echo none)" >&2; exit 1; }
.tools/gemini-cli-%: | node22
	$(NPM_INSTALL) .tools/gemini-cli @google/gemini-cli@$*
	@touch $@
.tools/claude-agent-acp-%: | node22
	$(NPM_INSTALL) .tools/claude-agent-acp @agentclientprotocol/claude-agent-acp@$*
	@touch $@
.tools/codex-acp-%: | node22
	$(NPM_INSTALL) .tools/codex-acp @agentclientprotocol/codex-acp@$*
	@touch $@

# The oldest libraries that are supported, which are Ubuntu 22.04's. The tests that are left out
# need tools that do not install beside them.
FLOORS := requests==2.25.1 urllib3==1.26.5 websocket-client==1.2.3 pynacl==1.5.0 typing-extensions==4.1.0
floors: $(VENV)/.floors ## run the tests on the oldest libraries (give it a VENV of its own)
	$(BIN)/python -m pytest -n 3 --ignore tests/test_examples.py --ignore tests/test_chaos.py \
		--ignore tests/test_openai_bot.py --ignore tests/test_structure.py -k 'not official_client' $(ARGS)

# Windows never runs these, or is refused before it does.
POSIX_ONLY := terminal/_pty|harness/_relay|_child/_posix|internal/bench
lint: $(VENV)/.dev ## run ruff, and strict mypy for Linux, macOS and Windows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent --exclude '$(POSIX_ONLY)'

golden: $(VENV)/.dev ## rewrite testdata/golden from what the code sends; review the diff
	UPDATE_GOLDEN=1 $(BIN)/python -m pytest -q tests/test_wire.py tests/test_routes.py tests/test_contract.py tests/test_terminal_frames.py tests/test_by_hand.py

surface: $(VENV)/.dev ## add new public names to testdata/golden/surface.txt; review the diff
	$(BIN)/python tests/surface.py

chaos: $(VENV)/.dev ## check the guarantees over 10,000 operations under faults (ARGS=--help)
	$(INTERNAL) chaos $(ARGS)

fuzz: $(VENV)/.dev ## run atheris on each of our own parsers, for a minute each
	$(PIP) install atheris
	for target in terminal turns acp relay; do $(INTERNAL) fuzz $$target 60 || exit; done

# Wine 8's server can crash late in a whole run, which then hangs, so each part gets a new server.
windows: .tools/windows/python ## run the tests on Windows' CPython under wine (needs wine and micromamba)
ifdef ARGS
	bash -o pipefail -c '"$$@" </dev/null 2>&1 | cat' - $< -m pytest -n 3 $(ARGS)
else
	for part in a-d e-p q-r s-z; do \
		$(MAKE) windows ARGS="tests/test_[$$part]*.py" || exit; $(<D)/stop || true; \
	done
endif
.tools/windows/python: internal/wine_setup.sh
	bash $< $(@D)

interop: $(VENV)/.peer ## run the vendor's SDK against the local cloud (Python 3.11 or later)
	$(BIN)/python -m pytest tests/interop.py

installs: $(VENV)/.dev ## run the main job from a wheel, from git, from a bundle and from a zipapp
	$(BIN)/python -m pytest tests/installs.py

bench: $(VENV)/.peer ## measure side by side with the vendor's SDK (Linux; ARGS=--help)
	$(INTERNAL) bench $(ARGS)

# To bundle for another machine: make bundle TARGET_PYTHON=3.8 TARGET_PLATFORM=manylinux2014_aarch64
BUNDLE ?= dist/bundle
TARGET := $(addprefix --python-version ,$(TARGET_PYTHON)) $(addprefix --platform ,$(TARGET_PLATFORM))
bundle: $(BIN)/python ## build dist/bundle, wheels that install with --no-index
	rm -f "$(BUNDLE)"/*.whl
	$(PIP) wheel --no-deps --wheel-dir "$(BUNDLE)" .
	$(PIP) download --only-binary :all: $(TARGET) --dest "$(BUNDLE)" "$(BUNDLE)"/*.whl
	@echo "On the other machine: python -m pip install --no-index $(BUNDLE)/*.whl"

ZIPAPP ?= dist/harness-runner.pyz
zipapp: ## build dist/harness-runner.pyz, the command as one file without its five libraries
	rm -rf build/zipapp
	mkdir -p build/zipapp "$$(dirname "$(ZIPAPP)")"
	cp -r beeos cmd/harness_runner internal/beeos_localcloud build/zipapp
	find build/zipapp -name __pycache__ -prune -exec rm -r {} +
	@# The entry point that zipapp itself would write drops the exit status.
	printf 'import sys\nfrom harness_runner._cli import main\nsys.exit(main())\n' >build/zipapp/__main__.py
	$(PYTHON) -m zipapp --compress --python '/usr/bin/env python3' --output "$(ZIPAPP)" build/zipapp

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
