# Every target sets up what it needs in .venv. The machine needs Python 3.11 or later and a C++20
# compiler.

PYTHON ?= python3
WERROR ?= OFF
# One more worker than CI has cores, since many tests mostly wait.
PYTEST_ARGS ?= -n 3 --durations 15
FUZZ_SECONDS ?= 600
FUZZ_CXX ?= clang++

SHELL := bash
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
PIP := "$(BIN)/python" -m pip install --disable-pip-version-check --quiet --no-compile
UV := "$(BIN)/python" .ci/install.py
# Nothing is compiled at install, so each module must be cached by the first process to import it.
unexport PYTHONDONTWRITEBYTECODE

# Folders are listed too, so that removing a file also causes a rebuild.
NATIVE := CMakeLists.txt \
	$(shell find csrc bindings -path csrc/tests -prune -o -path csrc/fuzz -prune -o -print)
CXX_SOURCES := $(shell find csrc bindings benchmarks -name '*.h' -o -name '*.cpp')

CORE_REQUIREMENTS := hypothesis psutil pytest pytest-timeout pytest-xdist trustme
CORE_TESTS := tests/diagnosis/test_{findings,hangs,rules}.py tests/goodput tests/run/test_{folding,run}.py \
	tests/cli/test_main.py \
	tests/flusher/test_rank_death.py tests/recording/test_{concurrency,event_values,exceptions}.py \
	tests/recording/test_{iterate,lifetime,recorder,spans}.py \
	tests/recording/test_stack_walks.py

SANITIZE_thread := -fsanitize=thread
SANITIZE_address := -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
OPTIMISE_thread := -O1
OPTIMISE_address := -Og  # these checks make -O1 take twice as long to compile
FUZZ_address := seeded
# Older sanitizer runtimes crash at start-up under the address randomisation of newer kernels.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: demo test lint test-native test-thread test-address test-python dist-check bench format
.PHONY: wheels test-arm64 stress fuzz dependencies test-newest build-thread build-address
MAKEFLAGS += --no-print-directory

demo: $(VENV)/.stepring
	"$(BIN)/stepring" demo

# Side by side, so that compiling and type-checking use the time that installs and tests wait.
test:
	@$(MAKE) --jobs --keep-going --output-sync=target lint test-native test-python test-newest

lint: $(VENV)/.dev $(VENV)/.stepring
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	nice "$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/pytest" benchmarks --collect-only -qq
	@"$(BIN)/clang-format" --dry-run -Werror $(CXX_SOURCES)

test-native: test-thread test-address

build-thread build-address: build-%: $(VENV)/.build-tools
	"$(BIN)/cmake" -S . -B build/$* -G Ninja --log-level=WARNING -DSTEPRING_WERROR=ON \
		-DSTEPRING_FUZZ=$(FUZZ_$*) \
		-DCMAKE_CXX_FLAGS="$(OPTIMISE_$*) -g1 -fno-omit-frame-pointer $(SANITIZE_$*)"
	"$(BIN)/cmake" --build build/$*

test-thread test-address: test-%: build-%
	$(FIXED_ADDRESSES) "$(BIN)/ctest" --test-dir build/$* -j 2 --output-on-failure --no-tests=error

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, which keeps the host's memory order.
test-arm64: $(VENV)/.build-tools
	"$(BIN)/cmake" -S . -B build/arm64 -G Ninja --log-level=WARNING -DSTEPRING_WERROR=ON \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-O2 \
		-DCMAKE_CROSSCOMPILING_EMULATOR='qemu-aarch64;-L;/usr/aarch64-linux-gnu' -DSTEPRING_FUZZ=seeded
	"$(BIN)/cmake" --build build/arm64
	"$(BIN)/ctest" --test-dir build/arm64 -j 2 --output-on-failure --no-tests=error

test-python: $(VENV)/.dev $(VENV)/.stepring
	"$(BIN)/pytest" $(PYTEST_ARGS)

# The tests that need no framework, from an installed wheel, on the newest Python that there is.
# Only the bindings are compiled again.
test-newest: $(VENV)/.stepring
	@newest=$$("$(BIN)/python" .ci/newest_python.py) && if [ -n "$$newest" ]; then set -x && \
		"$$newest" -m venv --without-pip build/newest && \
		nice $(UV) --python build/newest/bin/python --reinstall-package stepring \
			-Cbuild-dir=build/newest/native -Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 \
			-Ccmake.define.STEPRING_CORE="$(CURDIR)/build/python/csrc/libstepring.a" \
			'.[otlp,prometheus]' $(CORE_REQUIREMENTS) && \
		build/newest/bin/pytest -q -p no:cacheprovider $(CORE_TESTS); \
	else echo "There is no newer Python than $(VENV)'s."; fi

stress: $(VENV)/.dev $(VENV)/.stepring $(VENV)/.stress
	PATH="$$PATH:$(CURDIR)/build/dfanalyzer/bin" "$(BIN)/pytest" -m stress --timeout 3600 $(PYTEST_ARGS)
	$(MAKE) fuzz

# Needs clang with libFuzzer. The targets run side by side.
fuzz: $(VENV)/.atheris $(VENV)/.stepring
	"$(BIN)/cmake" -S . -B build/fuzz -G Ninja --log-level=WARNING -DSTEPRING_FUZZ=libfuzzer \
		-DCMAKE_CXX_COMPILER=$(FUZZ_CXX) \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -fno-omit-frame-pointer $(SANITIZE_address) -fsanitize=fuzzer-no-link"
	"$(BIN)/cmake" --build build/fuzz --target fuzz_{ring,journal,receive,totals,files}
	$(FIXED_ADDRESSES) csrc/fuzz/run build/fuzz $(FUZZ_SECONDS) ring journal receive totals \
		files event_lines dumps

# Installs a wheel, an sdist and a git URL as a user would: three builds, and the package index.
dist-check: $(VENV)/.dev $(VENV)/.stepring
	"$(BIN)/pytest" tests/test_packaging.py -o 'python_functions=check_*' --timeout 1200

# Needs micromamba. Each wheel is then installed and tried as a user would.
wheels: $(VENV)/.dev $(VENV)/.stepring
	.ci/wheels
	"$(BIN)/pytest" tests/test_wheels.py -o 'python_functions=check_*'

bench: $(VENV)/.dev $(VENV)/.peers $(VENV)/.stepring
	"$(BIN)/pytest" benchmarks --benchmark-quiet

format: $(VENV)/.dev
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CXX_SOURCES)

dependencies: $(VENV)/.build-tools $(VENV)/.dev

# Two installers at once would corrupt the environment, so each waits for the one before.
ifneq ($(filter-out demo test-newest,$(MAKECMDGOALS)),)
$(VENV)/.stepring: | $(VENV)/.dev
endif

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/uv: | $(VENV)/bin/pip
	$(PIP) uv

# Installed here, not in an isolated environment, so that a rebuild compiles only what changed.
$(VENV)/.build-tools: pyproject.toml | $(VENV)/bin/uv
	"$(BIN)/python" -c 'import sys, tomllib; \
		print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' <$< >$@.txt
	$(UV) -r $@.txt 'cmake>=3.20' ninja 'pip>=23.1'
	@touch $@

$(VENV)/.stepring: $(VENV)/.build-tools $(NATIVE)
	@echo "Building stepring. The first time takes a minute or two."
	$(PIP) --no-build-isolation -Cbuild-dir=build/python \
		-Ccmake.define.STEPRING_WERROR=$(WERROR) --editable .
	@touch $@

# PyTorch first, or Lightning would bring in the newest one, with gigabytes of CUDA.
$(VENV)/.dev: requirements-dev.txt | $(VENV)/.build-tools
	$(PIP) --no-deps $(shell grep '^torch==' $<)
	$(UV) -r $<
	@touch $@

$(VENV)/.peers: benchmarks/peers/requirements.txt | $(VENV)/.stepring
	$(UV) -r $<
	@touch $@

# Other projects' readers of what we write. DFAnalyzer's pins need an environment of their own.
$(VENV)/.stress: | $(VENV)/.dev $(VENV)/.stepring
	$(UV) kubernetes-validate viztracer
	$(PYTHON) -m venv --without-pip build/dfanalyzer
	$(UV) --python build/dfanalyzer/bin/python dftracer-analyzer==0.0.9 dftracer-utils==0.0.12
	@touch $@

$(VENV)/.atheris: | $(VENV)/.dev $(VENV)/.stepring
	$(UV) atheris
	@touch $@
