PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NETCONV := $(BIN)/netconv
GPU_PYTHON ?= $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')")
GPU_PLATFORMS := $(foreach glibc,2_34 2_28 2_27 2_24 2_17,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64
DEMO := build/demo
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq

# The tests start many processes, each of which would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint operators api-docs benchmarks gpu-kit driver test-tools cross-tools datasets

demo: driver
	$(BIN)/python examples/vovnet.py $(DEMO)/vovnet.onnx
	$(NETCONV) convert $(DEMO)/vovnet.onnx
	$(NETCONV) validate $(DEMO)/vovnet.json
	$(NETCONV) bench $(DEMO)/vovnet.json --per-layer
	$(NETCONV) convert $(DEMO)/vovnet.onnx --disable-fusing OSA_10_Concat -o $(DEMO)/vovnet-copy.json
	$(NETCONV) inspect $(DEMO)/vovnet-copy.json --layer 'OSA_*_Concat'
	$(NETCONV) validate $(DEMO)/vovnet-copy.json
	$(NETCONV) bench $(DEMO)/vovnet-copy.json --per-layer
	@command -v $(CC) >/dev/null || { $(APT_INSTALL) gcc libc6-dev; }
	$(NETCONV) compile $(DEMO)/vovnet.json
	$(NETCONV) runner $(DEMO)/runner --force
	$(CC) -O2 $(DEMO)/runner/*.c -ldl -lm -o $(DEMO)/netconv-run
	$(DEMO)/netconv-run $(DEMO)/vovnet.plan --check --bench 20 --output $(DEMO)/results

# A test that hangs fails after ten minutes, with its name and its stack.
test: driver test-tools $(VENV)/.with-tests
	$(BIN)/pytest -q -n auto --require-reach --round-trip-plans -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

test-slow: driver test-tools cross-tools datasets $(VENV)/.with-tests
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.with-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror runtime/c/*.c examples/c/*.c tests/plans/*.c

operators: driver $(VENV)/.with-tests
	$(BIN)/python -m tests.support.conformance

api-docs: $(VENV)/.with-tests
	$(BIN)/python -m tests.support.api_reference

benchmarks: driver datasets $(VENV)/.with-tests
	@$(NETCONV) devices --json | grep -q 'Portable Computing Language' || { $(APT_INSTALL) pocl-opencl-icd; }
	@command -v $(CC) >/dev/null || { $(APT_INSTALL) gcc libc6-dev; }
	$(BIN)/python -m benchmarks.compare

# What benchmarks/gpu_kit.py installs on a machine without a network. The two older releases keep it under 60 MB.
gpu-kit:
	rm -rf build/gpu-kit/wheels
	$(PYTHON) -m pip download -q --only-binary=:all: --python-version $(GPU_PYTHON) $(GPU_PLATFORMS) -d build/gpu-kit/wheels \
	  'onnxruntime<1.25' 'pillow<11' pytest hypothesis $$($(PYTHON) -c "import tomllib; \
	  print(*(need for need in tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'] if not need.startswith(('plotly', 'pygraphviz'))))")
	rm -f build/gpu-kit/wheels/sympy-* build/gpu-kit/wheels/mpmath-*  # only ONNX Runtime's tools need them
	du -sh build/gpu-kit/wheels

# A driver that is already there, else the `cpu` extra on x86-64 Linux, else Debian's PoCL.
driver: $(VENV)/.installed
	@$(NETCONV) devices >/dev/null 2>&1 || [ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/pip install -q -e '.[cpu]' || true
	@$(NETCONV) devices >/dev/null 2>&1 || ! command -v apt-get >/dev/null || { $(APT_INSTALL) pocl-opencl-icd; }
	$(NETCONV) devices

test-tools:
	@command -v oclgrind >/dev/null || { $(APT_INSTALL) oclgrind; }
	@command -v chromium >/dev/null || { $(APT_INSTALL) chromium; }
	@command -v c++ >/dev/null || { $(APT_INSTALL) g++; }

# For building the C runner in other ways and running it under qemu, and for compiling kernels for GPUs.
cross-tools:
	$(APT_INSTALL) clang cmake gcc-aarch64-linux-gnu gcc-mingw-w64-x86-64 lld qemu-user-static
	$(APT_INSTALL) clang-15 libclc-15 rocm-device-libs

datasets:
	@test -d /usr/share/datasets/fashion-mnist || { $(APT_INSTALL) dataset-fashion-mnist; }

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

# Most of these libraries' modules are never imported, so they are compiled only when they are.
$(VENV)/.with-tests: $(VENV)/.installed
	$(BIN)/pip install -q --no-compile -e '.[test]'
	@touch $@
