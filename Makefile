# Every target sets up what it needs, under .venv and build.

PYTHON ?= $(shell for name in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
RUNTIME ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
# 0 runs the tests in one process, which `ARGS=-s` needs.
WORKERS ?= $(if $(filter -s,$(ARGS)),0,2)

BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PINS := pyproject.toml constraints.txt
PACKAGE := .venv/.package-$(RUNTIME)
GPU_WHEEL := build/gpu-wheel/.installed
LLAMA_CPP := build/llama.cpp/.installed
LLAMA_QUANTIZE := build/llama-quantize/bin/llama-quantize
KERNELS := server/warmturn_server/runtime/cpu/kernels
GENERATOR := build/stub-generator
EXPORTERS := $(foreach name,genai optimum optimum-legacy quantizers,build/exporters/$(name)/.installed)
PROTOS := $(wildcard proto/warmturn/v1/*.proto)
FOR_TESTS := $(PACKAGE) .venv/.group-test build/templates/.installed
FOR_INTEGRATION := $(FOR_TESTS) .venv/.group-integration $(GPU_WHEEL) $(LLAMA_CPP) $(EXPORTERS) build/tools/.installed
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder

.PHONY: run test test-integration test-full test-cluster gpu-check lint stubs check-stubs baseline native-peer bench clean

# Starts a server with the default model, and chats with it.
run: $(PACKAGE)
	@$(BIN)/python -m warmturn_server.cli.quickstart

# Needs only Python, make and a C compiler.
test: $(FOR_TESTS)
	$(PYTEST) -m "not integration" --require-programs $(ARGS)

# The tests that need torch, other programs, exporters, installs, downloads, old releases, real models or long waits.
test-integration: $(FOR_INTEGRATION)
	$(PYTEST) -m integration $(ARGS)

# Both, with many more random cases, and the long tests.
test-full: $(FOR_INTEGRATION) $(LLAMA_QUANTIZE)
	$(PYTEST) --full --timeout=3600 $(ARGS)

# Runs the chart under load on the cluster that ARGS names. docs/development.md has the steps for kind.
test-cluster: $(PACKAGE) .venv/.group-test build/tools/.installed
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(BIN)/python -m tests.cluster $(ARGS)

# Measures a GPU and checks it against the CPU.
gpu-check: $(PACKAGE)
	$(BIN)/warmturn-server check-gpu --report build/gpu-check.md $(ARGS)

lint: $(PACKAGE) .venv/.group-lint check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/baseline.binpb

# At a release, so that what it adds is held too.
baseline: .venv/.group-lint
	$(BIN)/buf breaking proto --against proto/baseline.binpb
	$(BIN)/buf build proto --exclude-source-info --output proto/baseline.binpb

# A llama-server for this processor, from the sources that constraints.txt pins. The first build takes a while.
native-peer: $(LLAMA_CPP)
	tests/bench/build-native-peer build/llama.cpp build/native-peer

bench: $(PACKAGE) .venv/.group-integration build/templates/.installed .venv/.group-bench $(GPU_WHEEL) build/exporters/genai/.installed build/openvino/.installed build/tools/.installed native-peer $(LLAMA_QUANTIZE)
	$(BIN)/python -m tests.bench.run $(ARGS)

protoc = PATH="$(CURDIR)/$(GENERATOR)/bin:$$PATH" $(GENERATOR)/bin/python -m grpc_tools.protoc -Iproto $(1)
generate = $(call protoc,--python_out=$(1) --mypy_out=quiet:$(1) $(PROTOS)) \
	&& $(call protoc,--grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) $(filter %_service.proto,$(PROTOS)))

blocking_client = $(BIN)/python client/generate_blocking.py > $(1) && $(BIN)/ruff check --quiet --fix --unsafe-fixes $(1) \
	&& $(BIN)/ruff format --quiet $(1)

stubs: $(GENERATOR)/.installed .venv/.group-lint
	rm -f client/warmturn/v1/*_pb2*
	$(call generate,client)
	$(call blocking_client,client/warmturn/client.py)

check-stubs: $(GENERATOR)/.installed .venv/.group-lint
	rm -rf build/stubs && mkdir build/stubs
	$(call generate,build/stubs)
	$(call blocking_client,build/stubs/client.py)
	@diff -r -x __init__.py -x __pycache__ build/stubs/warmturn/v1 client/warmturn/v1 \
		&& diff build/stubs/client.py client/warmturn/client.py \
		|| { echo "The stubs are out of date: run make stubs"; exit 1; }

clean:
	rm -rf .venv build dist

# Dependency groups need pip 25.1.
define new_environment
	@test -n "$(PYTHON)" || { echo "warmturn needs Python 3.11 or later: set PYTHON to its path"; exit 1; }
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet 'pip>=25.1'
endef

.venv/.created:
	$(call new_environment,.venv)
	@touch $@

# The CPU and GPU runtimes overwrite each other's files, so a switch removes both first.
$(PACKAGE): .venv/.created $(PINS) $(wildcard $(KERNELS)/*.[ch] $(KERNELS)/../../cuda/kernels/*.c) $(KERNELS)/build.py
	@if ls .venv/.package-* 2>/dev/null | grep -qv $@; then \
		$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu && rm .venv/.package-*; fi
	$(BIN)/python $(INSTALL) --editable '.[$(RUNTIME)]'
	@touch $@

.venv/.group-%: .venv/.created $(PINS)
	$(BIN)/python $(INSTALL) --group $*
	@touch $@

# Test material, unpacked beside the environment: the GPU wheel, and real chat templates.
$(GPU_WHEEL): .venv/.created constraints.txt
	rm -rf $(@D)
	$(BIN)/python $(INSTALL) --no-deps --target $(@D) onnxruntime-gpu cuda-bindings cuda-pathfinder triton
	@touch $@

build/templates/.installed: .venv/.created constraints.txt
	rm -rf $(@D)
	$(BIN)/python $(INSTALL) --no-deps --no-compile --target $(@D) trl
	@touch $@

$(LLAMA_CPP): .venv/.created constraints.txt tests/install-llama-cpp
	tests/install-llama-cpp $(BIN)/python $(@D)

# Without micromamba, the tests that need it skip.
$(LLAMA_QUANTIZE):
	-micromamba create --quiet --yes --prefix build/llama-quantize --override-channels --channel conda-forge 'llama.cpp=*=cpu*'

build/tools/.installed: tests/install-tools
	tests/install-tools $(@D)

# Their pins conflict with ours and each other's, so each goes ahead of the environment on its own PYTHONPATH.
build/exporters/%/.installed: .venv/.created pyproject.toml
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --group exporter-$*
	@touch $@

build/openvino/.installed: .venv/.created pyproject.toml
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --group openvino
	@touch $@

$(GENERATOR)/.installed: pyproject.toml
	$(call new_environment,$(GENERATOR))
	$(GENERATOR)/bin/python -m pip install --quiet --group stubs
	@touch $@
