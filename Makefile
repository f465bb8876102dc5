PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# DVC's stages call `burnish`, and so do the tests.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install run test test-slow test-adapters test-all test-wide test-cluster test-gpu test-vllm test-gguf lint bench

install: .venv/.installed

# A strict editable install lists its files, so it is redone when a folder gains or loses one.
FOLDERS := $(shell find src/burnish flows tasks params -type d ! -name __pycache__)
SOURCES := $(shell find $(FOLDERS) -maxdepth 1 -type f ! -name '*.pyc' | sort | cksum | cut -d' ' -f1)

# pip would compile the libraries on one core, which takes minutes. Like pip, this passes over the few files that
# are not valid Python, such as templates.
.venv/.dependencies: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

.venv/.sources-$(SOURCES):
	mkdir -p .venv && rm -f .venv/.sources-* && touch $@

.venv/.installed: .venv/.dependencies .venv/.sources-$(SOURCES)
	$(BIN)/pip install --quiet --no-deps --editable . --config-settings editable_mode=strict
	$(BIN)/python -m compileall -q build
	touch $@

run: install
	$(BIN)/burnish run

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

# Not among the `dev` extra: once DeepSpeed and W&B are installed, Accelerate and TRL import them in every stage,
# which takes seconds. So they are installed as late as possible.
.venv/.deepspeed .venv/.wandb: .venv/.%: .venv/.dependencies
	$(BIN)/pip install --quiet --constraint constraints.txt $*
	touch $@

# For the tests of the web UIs, which are skipped without it. Only root can install Debian's.
.venv/.chromium: .venv/.dependencies
	command -v chromium || [ "$$(id -u)" != 0 ] || ! command -v apt-get || \
		{ apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium > /dev/null; }
	touch $@

test-slow: install .venv/.chromium
	$(PYTEST) -m slow -k 'not deepspeed and not wandb'
	$(MAKE) test-adapters
	$(MAKE) .venv/.deepspeed .venv/.wandb
	$(PYTEST) -m slow -k 'deepspeed or wandb'

# On top of .venv and not in it, since both libraries want other versions of some packages than constraints.txt has.
.venv/adapters/.installed: .venv/.dependencies
	$(PYTHON) -m venv .venv/adapters
	$(BIN)/python -c "import sysconfig as s; print(f'import site; site.addsitedir({s.get_path(\"purelib\")!r})')" \
		> "$$(echo .venv/adapters/lib/python*/site-packages)/borrowed.pth"
	.venv/adapters/bin/pip install --quiet --no-warn-conflicts openenv==0.10.0 reasoning-gym==0.1.25
	touch $@

test-adapters: install .venv/adapters/.installed
	.venv/adapters/bin/python -m pytest -m adapters tests/agents/test_adapters.py

test-all:
	$(MAKE) test
	$(MAKE) test-slow

test-wide: install .venv/.deepspeed
	$(PYTEST) -m wide

.venv/.cluster: .venv/.dependencies
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[postgres]' --config-settings editable_mode=strict
	touch $@

# An S3 server. Without micromamba, or a `weed` of your own, its test is skipped.
.venv/seaweedfs:
	! command -v micromamba || micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

test-cluster: install .venv/.cluster .venv/seaweedfs
	$(BIN)/python tests/support/postgres.py
	PATH="$$PATH:$(CURDIR)/.venv/seaweedfs/bin" $(BIN)/pytest -m cluster -rs tests/cluster

test-gpu: install .venv/.deepspeed
	$(BIN)/pytest -m gpu -rs tests/gpu

.venv-vllm/.installed: .venv/.dependencies tests/real_vllm/make_environment.py
	$(BIN)/python tests/real_vllm/make_environment.py .venv-vllm
	touch $@

test-vllm: install .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest -m vllm tests/real_vllm

# Later builds of this package lack the converter.
.venv/llama.cpp:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge llama.cpp=8646

# Apart from llama.cpp, whose libraries it would load in place of its own.
.venv/ollama:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'ollama=*=cpu*'

.venv/.gguf: .venv/.dependencies
	$(BIN)/pip install --quiet --constraint constraints.txt gguf sentencepiece
	touch $@

test-gguf: install .venv/.gguf .venv/llama.cpp .venv/ollama
	PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin:$(CURDIR)/.venv/ollama/bin" $(BIN)/pytest -m gguf

DATA ?= ../shared/data

bench: install $(if $(filter cuda,$(DEVICE)),,.venv/.gguf .venv/llama.cpp)
	PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin" $(BIN)/python benchmarks/speed --data '$(DATA)' $(if $(DEVICE),--device $(DEVICE)) $(WORKLOADS)
