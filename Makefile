# Every target does its own set-up. Python environments are kept outside the checkout.
PYTHON ?= python3
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pageweave/envs
STACKS := 2.5.1 2.11.0
MATRIX ?= 2.3.1 2.5.1 2.7.1 2.11.0 2.16.0
DEMO_STACK ?= 2.5.1
export PYTHON
export CONDA_JEMALLOC := $(ENVS)/jemalloc
export PATH := $(ENVS)/tools/bin:$(PATH)

C_FILES = $(shell find allocator offload include bench bindings examples tests -name '*.[ch]' -o -name '*.cpp')
CONFIGURE = cmake -S . -G Ninja -DPAGEWEAVE_BENCH=ON -DPAGEWEAVE_WERROR=$(if $(CI),ON,OFF) \
	-DPython_EXECUTABLE="$(ENVS)/tools/bin/python" --log-level=WARNING

.PHONY: build tools demo test test-c test-matrix test-gpu adapters wheel lint format clean
.NOTPARALLEL:

build: tools
	$(CONFIGURE) -B build
	cmake --build build

tools:
	@scripts/system-packages.sh g++
	@scripts/environment.sh "$(ENVS)" tools

install-%: tools
	@scripts/environment.sh "$(ENVS)" $*
	"$(ENVS)/$*/bin/python" -m pip install -q --disable-pip-version-check --force-reinstall --no-deps .

demo: build install-$(DEMO_STACK)
	"$(ENVS)/$(DEMO_STACK)/bin/python" bench/demo.py

test: test-c lint $(STACKS:%=test-torch-%) $(STACKS:%=test-extras-%)

test-c: tools
	@scripts/system-packages.sh check pkg-config libjemalloc2
	$(CONFIGURE) -B build -DPAGEWEAVE_TESTS=ON
	cmake --build build
	build/c_tests
	LD_PRELOAD=libjemalloc.so.2 build/c_tests

# Tests marked `once` do not depend on the version of PyTorch, so only the oldest stack runs them.
PYTEST = -m pytest -q -n auto --maxprocesses 4 --dist loadfile
test-torch-%: build install-%
	@scripts/system-packages.sh git libjemalloc2
	@scripts/conda-jemalloc.sh "$(CONDA_JEMALLOC)"
	"$(ENVS)/$*/bin/python" $(PYTEST) $(if $(filter 2.5.1,$*),,-m "not once") $(TESTS)

test-extras-%: build install-%-extras
	"$(ENVS)/$*-extras/bin/python" $(PYTEST) --dist load tests/extras $(TESTS)

test-matrix: adapters $(MATRIX:%=test-torch-%)

adapters: install-2.11.0
	"$(ENVS)/2.11.0/bin/python" scripts/prebuild.py build/prebuilt

wheel: adapters
	python -m pip wheel -q . -w dist -C cmake.define.PAGEWEAVE_PREBUILT="$(CURDIR)/build/prebuilt"

# Sets nothing up, because the machine may have no network.
test-gpu: PATH := $(subst $(ENVS)/tools/bin:,,$(PATH))
test-gpu:
	@tests/gpu/run.sh

lint: tools install-2.11.0
	@scripts/system-packages.sh clang-format clang-tidy check pkg-config
	$(CONFIGURE) -B build -DPAGEWEAVE_TESTS=ON
	@clang-format --dry-run --Werror $(C_FILES)
	ruff format --check .
	ruff check .
	mypy --python-executable "$(ENVS)/2.11.0/bin/python"
	@printf '%s\n' $(filter-out examples/%,$(filter %.c,$(C_FILES))) | xargs -P "$$(nproc)" -n 8 clang-tidy --quiet -p build
	clang-tidy --quiet examples/c/*.c -- -Iinclude
	"$(ENVS)/2.11.0/bin/python" scripts/check_adapter.py --tidy

format: tools
	@clang-format -i $(C_FILES)
	ruff check --fix-only --quiet .
	ruff format .

clean:
	rm -rf build dist
