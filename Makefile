# Every target sets up what it needs in $(VENV). For another Python:
#   make test-core PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PINS ?= --constraint constraints.txt
PIP := $(RUN) -m pip install --quiet --disable-pip-version-check $(PINS)
EXTRAS := openai,anthropic,google-genai,bedrock,litellm,langchain,openai-agents,pydantic-ai,mcp,cost,top,serve,otel,nats
PARALLEL ?= --numprocesses=auto --maxprocesses=4 --dist=worksteal
CORE_TESTS := tests/events tests/host tests/hub tests/journal tests/ledger tests/feed tests/tools \
	tests/control tests/encoders/test_functions.py \
	tests/test_layers.py tests/test_public_api.py::test_the_api_is_as_pinned
# The encoders' real clients. Without npm, their tests skip.
CLIENTS := tests/encoders/clients
NODE_MODULES := $(if $(shell command -v npm),$(CLIENTS)/node_modules/.installed)

.PHONY: demo test test-core test-floors test-jitter lint bench soak fuzz clean
.NOTPARALLEL:

demo: $(VENV)/.built
	$(VENV)/bin/pyobserver demo

test: $(VENV)/.built $(VENV)/.extras $(NODE_MODULES)
	$(RUN) -m pytest $(PARALLEL) $(ARGS)

test-core: $(VENV)/.built $(VENV)/.group-core-test
	$(RUN) -m pytest $(PARALLEL) $(CORE_TESTS) $(ARGS)

test-floors: $(VENV)/.group-floors
	$(RUN) .ci/floors.py $(PARALLEL) $(ARGS)

test-jitter: $(VENV)/.built $(VENV)/.group-core-test
	$(CC) -O2 -shared -fPIC tests/evidence/jitter.c -o $(VENV)/jitter.so -ldl
	LD_PRELOAD=$(abspath $(VENV))/jitter.so $(RUN) -m pytest $(PARALLEL) --timeout=1800 \
		$(or $(ARGS),$(CORE_TESTS))

lint: $(VENV)/.built $(VENV)/.extras $(VENV)/.group-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.built $(VENV)/.extras $(VENV)/.group-bench
	$(RUN) -m pytest bench --timeout=0 --benchmark-quiet --write-docs $(ARGS)

soak: $(VENV)/.built $(VENV)/.group-core-test
	$(RUN) tests/evidence/soak.py $(ARGS)
	$(RUN) -m tests.evidence.journal_soak $(JOURNAL_ARGS)
	EVERY_BYTECODE=1 $(RUN) -m pytest --timeout=3600 --show-capture=no \
		$$(grep -rl --include='test_*.py' 'tests.interrupting' tests)

FUZZ_SECONDS ?= 600
fuzz: $(VENV)/.built $(VENV)/.group-core-test
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(RUN) -m pytest -s tests/evidence/test_c.py -k fuzzer

clean:
	rm -rf $(VENV) build dist *.egg-info pyobserver/*.so $(CLIENTS)/node_modules

# Dependency groups need pip 25.1.
$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml setup.py $(wildcard core/*.* csrc/*/*.* csrc/*/*/*)
	$(PIP) --editable .
	touch $@

$(VENV)/.extras: $(VENV)/.created pyproject.toml constraints.txt
	$(PIP) --editable '.[$(EXTRAS)]' --group test
	touch $@

$(VENV)/.group-%: $(VENV)/.created pyproject.toml constraints.txt
	$(PIP) --group $*
	touch $@

$(CLIENTS)/node_modules/.installed: $(CLIENTS)/package.json $(CLIENTS)/package-lock.json
	cd $(CLIENTS) && npm ci --ignore-scripts --no-audit --no-fund
	touch $@
