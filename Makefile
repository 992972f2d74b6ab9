# Each target sets up what it needs, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
JOBS ?= $(shell nproc)
export PATH := $(BIN):$(PATH)
# Packages are installed uncompiled, so without a bytecode cache each process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

# $(call configure,FOLDER,OPTIONS)
configure = $(BIN)/cmake -S . -B build/$(1) -G Ninja -DPython_EXECUTABLE=$(BIN)/python --log-level=WARNING $(2)
# Waiting threads must not spin beside another test.
CTEST = OMP_WAIT_POLICY=passive $(BIN)/ctest -j $(JOBS) --output-on-failure
CPP_FILES = $(shell find src tests benchmarks examples -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build quickstart quick test sanitize quick-lint lint format bench wheel check-install oldest-torch clean

build: .venv/build.stamp
	$(call configure,dev)
	$(BIN)/cmake --build build/dev -j $(JOBS) --target python_modules

quickstart: build
	$(BIN)/python -m treadle.quickstart

quick: quick-lint build .venv/test.stamp
	$(BIN)/python -m pytest -n $(JOBS) -m quick

test: .venv/test.stamp
	@scripts/need gtest openssl browser namespaces
	$(call configure,dev,-DTREADLE_TESTS=ON)
	$(BIN)/cmake --build build/dev -j $(JOBS)
	$(CTEST) --test-dir build/dev
	$(BIN)/python -m pytest -n $(JOBS)

# The torch-free tests under AddressSanitizer and UBSan, and the channels' under ThreadSanitizer.
ASAN = address,undefined
NO_TORCH = -DTREADLE_TORCH=OFF -DTREADLE_PYTHON=OFF -DTREADLE_TESTS=ON
sanitize: .venv/build.stamp
	@scripts/need gtest openssl
	$(call configure,asan,$(NO_TORCH) -DTREADLE_SANITIZE=$(ASAN))
	$(BIN)/cmake --build build/asan -j $(JOBS)
	$(CTEST) --test-dir build/asan
	$(call configure,tsan,$(NO_TORCH) -DTREADLE_SANITIZE=thread)
	$(BIN)/cmake --build build/tsan -j $(JOBS) --target channel_test
	setarch -R build/tsan/tests/cpp/channel/channel_test --gtest_brief=1

quick-lint: .venv/lint.stamp
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports
	$(BIN)/python scripts/layers.py

lint: quick-lint
	@scripts/need gtest benchmark openssl zeromq
	$(call configure,tidy,-DTREADLE_TESTS=ON -DTREADLE_BENCHMARKS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON)
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py build/tidy $(JOBS)

format: .venv/lint.stamp
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

bench: build .venv/bench.stamp
	@scripts/need tcmalloc benchmark zeromq
	$(call configure,bench,-DTREADLE_TORCH=OFF -DTREADLE_PYTHON=OFF -DTREADLE_BENCHMARKS=ON)
	$(BIN)/cmake --build build/bench -j $(JOBS) --target limits
	$(BIN)/python benchmarks/peers/run.py $(WORKLOADS)

# For the torch in .venv, or for the release that TORCH names. What torch loads stays out of it.
WHEEL_ENV = $(if $(TORCH),$(CURDIR)/build/torch-$(TORCH),$(CURDIR)/.venv)
wheel: .venv/wheel.stamp
	@scripts/need openssl
ifdef TORCH
	$(PYTHON) -m venv $(WHEEL_ENV)
	$(BIN)/python -m pip --python $(WHEEL_ENV)/bin/python install --no-compile --group build torch==$(TORCH)
endif
	rm -rf build/unrepaired
	$(WHEEL_ENV)/bin/python -m pip wheel --no-deps --no-build-isolation -w build/unrepaired \
	  -Cbuild-dir=build/wheel$(TORCH) .
	$(BIN)/auditwheel repair -w dist build/unrepaired/*.whl \
	  $(foreach name,torch c10 gomp cuda,--exclude 'lib$(name)*')

check-install:
	@scripts/need compiler ccache python:$(PYTHON)
	PYTHON=$(PYTHON) scripts/check_install

# Builds against the oldest torch that is supported, without its dependencies.
OLDEST = $(CURDIR)/build/oldest-torch
oldest-torch: .venv/build.stamp
	$(PYTHON) -m venv --without-pip $(OLDEST)/venv
	$(BIN)/python -m pip --python $(OLDEST)/venv/bin/python install --quiet --no-compile --no-deps \
	  'torch==2.11.*' pybind11 nlohmann-json
	PYTHON=$(OLDEST)/venv/bin/python FOLDER=$(OLDEST) WHEELS=$(OLDEST)/none JOBS=$(JOBS) \
	  CMAKE_ARGS=-DTREADLE_WERROR=ON scripts/gpu build

clean:
	rm -rf build python/*.so python/treadle/*.so python/treadle/_build_info.py

.venv/pip.stamp:
	@scripts/need compiler ccache python:$(PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

# The package is installed in place, and `build` puts its compiled modules there.
.venv/build.stamp: .venv/pip.stamp pyproject.toml
	$(BIN)/python -m pip install --no-compile --group build
	$(BIN)/python -m pip install --no-compile --no-build-isolation -Cwheel.cmake=false -e .
	touch $@

# llama.cpp is compiled for this machine, which takes several minutes.
.venv/bench.stamp: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
.venv/%.stamp: .venv/build.stamp
	$(BIN)/python -m pip install --no-compile --group $*
	touch $@
