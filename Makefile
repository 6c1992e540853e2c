# Each target first installs what it lacks. PRESET=asan or PRESET=tsan builds with a sanitizer.
PRESET ?= release
BUILD := build/$(PRESET)
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
MEASUREMENTS ?= ../shared/measurements
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?=
PYTHON_ENV := $(CURDIR)/build/python
TARGET_ENVS ?= $(CURDIR)/build/targets
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.hpp' '*.cu' '*.cuh')

PROGRAM_PACKAGES := g++ cmake ninja-build libboost-dev libcli11-dev libcurl4-openssl-dev \
                    libeigen3-dev libfmt-dev libmimalloc-dev libopenblas-pthread-dev \
                    nlohmann-json3-dev rapidjson-dev zlib1g-dev
PACKAGES := $(PROGRAM_PACKAGES) doctest-dev libbenchmark-dev libopenmpi-dev openmpi-bin python3-dev
# For the CUDA module's cuDNN frontend and its test doubles.
HAS_CUDA := $(shell PATH="$$PATH:/usr/local/cuda/bin" command -v nvcc)
PACKAGES += $(if $(HAS_CUDA),python3-pip libboost-context-dev)
WITH_PYTHON := -DTP_PLAN_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON_ENV)/bin/python
BUILT_MODULES := $(if $(filter clean,$(MAKECMDGOALS)),,$(wildcard $(BUILD)/libtp_plan_cuda.so $(BUILD)/libtp_plan_mpi.so))
BUNDLE ?= bundle/dependencies.tar.gz
# An active environment from environment.yml has everything, and needs no root.
INSTALL_PACKAGES := test -n "$(CONDA_PREFIX)" -a -d "$(CONDA_PREFIX)/include/CLI" || scripts/install-packages
# Succeeds if the build folder is configured with TP_PLAN_PROGRAM_ONLY set to $1.
is_configured = test -f $(BUILD)/build.ninja && grep -qx 'TP_PLAN_PROGRAM_ONLY:BOOL=$1' $(BUILD)/CMakeCache.txt

.PHONY: build demo test install python python-test package-test parity export-check bench \
        versus-pytorch accuracy presets fuzz slow-link bundle gpu-check gpu-rehearsal \
        compile-alone lint format prerequisites browser configure configure-program \
        configure-lint clean

build: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan

# The demo runs on CPU threads, so it needs neither the CUDA nor the MPI module. Modules that are
# already built are kept up to date, because they must match the program that loads them. Other
# goals on the same command line share the build folder, and need all of it.
demo: $(if $(BUILT_MODULES)$(filter-out demo clean,$(MAKECMDGOALS)),configure,configure-program)
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan
	@scripts/demo $(BUILD)/tp-plan build/demo

test: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan-all-tests
	ctest --preset $(PRESET) -j $(JOBS)

install: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan tp_plan_shared_cli
	cmake --install $(BUILD) --prefix $(PREFIX)

# Lays the Python package out in build/site, from the same objects as the program.
python: build $(PYTHON_ENV)/ready
	cmake --preset $(PRESET) $(WITH_PYTHON) >/dev/null
	cmake --build --preset $(PRESET) -j $(JOBS) --target _core
	rm -rf build/site
	cmake --install $(BUILD) --component python --prefix build/site >/dev/null

python-test: python browser
	PYTHONPATH=$(CURDIR)/build/site $(PYTHON_ENV)/bin/python -m pytest tests/python

browser:
	@scripts/install-packages chromium

# Builds the project twice more: for a wheel, and for an install from this repository's git URL.
package-test: prerequisites
	@scripts/install-packages python3-venv
	tests/packages.sh

# Downloads PyTorch and the GPT-2 checkpoint.
parity: build $(PYTHON_ENV)/ready
	TP_PLAN=$(CURDIR)/$(BUILD)/tp-plan $(PYTHON_ENV)/bin/python -m pytest tests/pytorch

# Holds the exports against their targets' own checks. The installs are large.
export-check: build $(TARGET_ENVS)/ready
	TP_PLAN=$(CURDIR)/$(BUILD)/tp-plan $(TARGET_ENVS)/train/bin/python -m pytest tests/targets/train
	TP_PLAN=$(CURDIR)/$(BUILD)/tp-plan $(TARGET_ENVS)/tune/bin/python -m pytest tests/targets/tune
	TP_PLAN=$(CURDIR)/$(BUILD)/tp-plan $(TARGET_ENVS)/serve/bin/python -m pytest tests/targets/serve
	TP_PLAN=$(CURDIR)/$(BUILD)/tp-plan $(TARGET_ENVS)/sglang/bin/python -m pytest tests/targets/sglang

bench: build
	python3 benchmarks/search_cost.py $(BUILD)/tp-plan
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan-benchmarks
	$(BUILD)/tp-plan-benchmarks

versus-pytorch: build $(PYTHON_ENV)/ready
	@scripts/install-packages time
	$(PYTHON_ENV)/bin/python benchmarks/versus_pytorch.py $(BUILD)/tp-plan

accuracy: build
	python3 benchmarks/calibration_accuracy.py $(BUILD)/tp-plan
	python3 benchmarks/calibration_accuracy.py $(BUILD)/tp-plan --layouts staged --ranks 2 4

# Fits the presets to published measurements: kernels and links, and on top of those whole runs.
# The next build compiles the result in.
presets: build
	$(BUILD)/tp-plan calibrate presets $(MEASUREMENTS)/*.csv -o cost/data/kernel_fit.json
	TP_PLAN_FITS=cost/data $(BUILD)/tp-plan calibrate presets $(MEASUREMENTS)/training.jsonl \
	  $(MEASUREMENTS)/training_2026.jsonl $(MEASUREMENTS)/fine_tuning.jsonl \
	  $(MEASUREMENTS)/inference.jsonl $(MEASUREMENTS)/serving.jsonl -o cost/data/run_fit.json

# Runs each of FUZZ_TARGETS, by default all, for FUZZ_SECONDS.
fuzz: prerequisites
	@scripts/install-packages clang-19 libclang-rt-19-dev
	@test -f build/fuzz/build.ninja || cmake --preset fuzz
	cmake --build --preset fuzz -j $(JOBS) --target tp-plan-fuzzer
	tests/fuzz/run build/fuzz/tp-plan-fuzzer build/fuzz/runs $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# Needs root, for network namespaces.
slow-link: build
	@scripts/install-packages iproute2
	python3 benchmarks/slow_link.py $(BUILD)/tp-plan

bundle: configure
	@scripts/bundle $(BUNDLE)

# With a bundle it installs and downloads nothing. docs/gpus.md describes its variables.
gpu-check: $(if $(wildcard $(BUNDLE)),,configure)
	python3 benchmarks/gpu_check.py $(if $(wildcard $(BUNDLE)),--bundle $(BUNDLE)) \
	  $(if $(REPORT),--report "$(REPORT)") $(if $(SECTIONS),--sections "$(SECTIONS)") \
	  $(if $(BUDGET),--seconds $(BUDGET)) $(if $(WEIGHTS),--weights "$(WEIGHTS)")

# Builds as an offline host would, from a new bundle in a clean copy, and checks on the doubles.
gpu-rehearsal: configure $(PYTHON_ENV)/ready
	cmake --build --preset $(PRESET) -j $(JOBS) --target tp-plan-all-tests
	DOUBLES_GPUS=2 $(PYTHON_ENV)/bin/python benchmarks/gpu_check.py --rehearse $(BUILD)/doubles \
	  --report build/gpu-rehearsal.md

# The presets build several files as one, and CMake by default builds each by itself.
compile-alone: configure-lint
	@scripts/install-packages clang-22
	scripts/compile-alone build/lint --jobs $(JOBS)

# clang-tidy reads each library as one unit, as third-party headers take long to parse. Versions
# before 22 also run every check on those headers, which takes three times as long.
# It reads the CUDA module in its build for the host, which has the kernels too.
lint: configure-lint
	@scripts/install-packages clang-format-22 clang-tidy-22
	@echo clang-format; clang-format-22 --dry-run --Werror $(CXX_FILES)
	$(PYTHON_ENV)/bin/ruff check
	$(PYTHON_ENV)/bin/ruff format --check
	$(PYTHON_ENV)/bin/mypy
	@echo clang-tidy; sed -n 's/^ *"file": "\(.*\)".*/\1/p' build/lint/compile_commands.json | \
	  grep -Ev '/tp_plan_cuda.dir/|\.cu$$|/nanobind/' | sort -u | xargs ls -S | xargs -P $(JOBS) -n 1 clang-tidy-22 -p build/lint --config-file=.clang-tidy --quiet

format: $(PYTHON_ENV)/ready
	@scripts/install-packages clang-format-22
	@clang-format-22 -i $(CXX_FILES)
	$(PYTHON_ENV)/bin/ruff format

prerequisites:
	@$(INSTALL_PACKAGES) $(PACKAGES)

configure: prerequisites
	@$(call is_configured,OFF) || test -z "$(HAS_CUDA)" || scripts/fetch-cudnn-frontend build/cudnn-frontend
	@$(call is_configured,OFF) || cmake --preset $(PRESET)

# The program's objects are the same in both configurations, so switching compiles nothing twice.
configure-program:
	@$(INSTALL_PACKAGES) $(PROGRAM_PACKAGES)
	@$(call is_configured,ON) || cmake --preset $(PRESET) -DTP_PLAN_PROGRAM_ONLY=ON

configure-lint: configure $(PYTHON_ENV)/ready
	cmake --preset lint $(WITH_PYTHON) >/dev/null

$(PYTHON_ENV)/ready: scripts/python-env
	@scripts/python-env $(PYTHON_ENV)
	@touch $@

$(TARGET_ENVS)/ready: scripts/target-envs
	@scripts/target-envs $(TARGET_ENVS)
	@touch $@

clean:
	rm -rf build
