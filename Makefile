# A thin front for CMake. Each target first installs what it needs and the machine lacks.
#   make        build/keepquant, for every device whose compiler is there
#   make run    asks the default model a question; MODEL and PROMPT choose others
#   make test   all tests; CTEST_FLAGS='-R gguf' picks some
# CMAKE_FLAGS go to CMake. APT_INSTALL=: leaves the system's packages alone.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Tell me briefly about the capital of France.
JOBS ?= $(shell nproc)
APT_INSTALL ?= sh tools/apt_install.sh
export MODEL PROMPT

BUILD_PACKAGES := gcc libc6-dev cmake ninja-build pkg-config ca-certificates libpcre2-dev libutf8proc-dev \
                  libjansson-dev libcurl4-openssl-dev libssl-dev libmicrohttpd-dev libedit-dev
TEST_PACKAGES := libcmocka-dev python3-venv

# NVIDIA's images take minutes to compile. With no GPU to run them, `run` and `test` leave them out of a new build.
FIRST_FLAGS = $(shell test -e build/CMakeCache.txt || nvidia-smi -L >/dev/null 2>&1 || echo -DKEEPQUANT_NVCC=OFF)
LEFT_OUT = $(shell grep -qs '^KEEPQUANT_NVCC:.*=OFF$$' build/CMakeCache.txt && echo -UKEEPQUANT_NVCC)

define build
cmake -B build -G Ninja --log-level=WARNING $(1) $(CMAKE_FLAGS)
cmake --build build --parallel $(JOBS)
endef

.PHONY: all run test clean test-programs build-packages test-packages
.NOTPARALLEL:

all: build-packages
	$(call build,-DKEEPQUANT_TESTS=OFF $(LEFT_OUT))

run: build-packages
	$(call build,-DKEEPQUANT_TESTS=OFF $(FIRST_FLAGS))
	build/keepquant chat -hf "$$MODEL" -p "$$PROMPT" -n 256 --temp 0

test-programs: test-packages build/venv/installed
	$(call build,-DKEEPQUANT_TESTS=ON -DKEEPQUANT_PYTHON="$(CURDIR)/build/venv/bin/python" $(FIRST_FLAGS))

test: test-programs
	ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_FLAGS)
	@echo 'Skipped, for want of a device, a package or a variable (see docs/testing.md):'
	@awk '$$2 == "Test:" { test = $$3 } \
	      sub(/^SKIPPED [^ ]* [^ ]* /, "") || (/^\[  SKIPPED \] [a-z]/ && sub(/.*\] /, "")) { print "  " test ": " $$0 }' \
	      build/Testing/Temporary/LastTest.log | sort -u

clean:
	rm -rf build

build-packages:
	@$(APT_INSTALL) $(BUILD_PACKAGES)

test-packages:
	@$(APT_INSTALL) $(BUILD_PACKAGES) $(TEST_PACKAGES)

build/venv/installed: tests/requirements.txt
	python3 -m venv build/venv
	build/venv/bin/pip install --quiet --no-compile -r $<
	touch $@
