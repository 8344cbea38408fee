MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Explain in a few sentences why the sky is blue.

# Paddle has wheels for Python 3.10 to 3.13.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
OPS := fastdeploy_mtp/_custom_ops.so
OP_SOURCES := $(shell find custom_ops -type f)
CASES := tests/custom_ops/kernel_cases.cc
# Every install compiles the ops, so the first one brings the tools too if they are wanted.
DEV := $(if $(filter test test-all lint,$(MAKECMDGOALS)),[dev])

.PHONY: run test test-all lint sanitize test-arm clean

# Through the environment, so that neither make nor the shell rewrites the text.
run: export QUESTION := $(value PROMPT)
run: $(OPS)
	$(BIN)/fastdeploy-mtp chat --model $(MODEL) --temperature 0 --max-tokens 200 "$$QUESTION" </dev/null

PYTEST := $(BIN)/pytest -q -rs --numprocesses 2 --dist loadfile

test: $(OPS) .venv/dev-tools
	$(PYTEST) -m "not slow"

test-all: $(OPS) .venv/dev-tools
	$(PYTEST)

lint: $(OPS) .venv/dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(OP_SOURCES) $(CASES) benchmarks/peers/limits.cc
	$(BIN)/lint-imports

sanitize: build/address/sanitize build/thread/sanitize
	build/address/sanitize
	build/thread/sanitize

# Neoverse N1 has only the dot product, and Cortex-A53 must fall back to the plain kernels.
test-arm: build/arm/kernel_cases
	for cpu in max neoverse-n1 cortex-a53; do qemu-aarch64 -cpu $$cpu $< || exit; done

# The flags that matter are those of setup.py.
KERNEL_FLAGS := -std=c++17 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
SANITIZED = $(CXX) $(KERNEL_FLAGS) -O1 -g1 -fsanitize=$*
FOR_ARM := aarch64-linux-gnu-g++ $(KERNEL_FLAGS) -O3
DOTPROD := -march=armv8.2-a+dotprod
AVX2 := -mavx2 -mfma -mf16c
AVX512 := $(AVX2) $(addprefix -mavx512,f bw dq vl)
KERNELS := custom_ops/cpu/kernels/kernels.cc

build/%/sanitize: $(CASES) $(OP_SOURCES)
	mkdir -p $(@D)
	$(SANITIZED) -DFDMTP_ISA_AVX2 $(AVX2) -c $(KERNELS) -o $(@D)/avx2.o
	$(SANITIZED) -DFDMTP_ISA_AVX512_BW $(AVX512) -c $(KERNELS) -o $(@D)/avx512_bw.o
	$(SANITIZED) -DFDMTP_ISA_AVX512_VNNI $(AVX512) -mavx512vnni -c $(KERNELS) -o $(@D)/avx512_vnni.o
	$(SANITIZED) -DFDMTP_ISA_AVX512 $(AVX512) -mavx512vnni -mavx512bf16 -c $(KERNELS) -o $(@D)/avx512.o
	$(SANITIZED) -pthread $< custom_ops/cpu/*.cc $(KERNELS) $(@D)/*.o -o $@

build/arm/kernel_cases: $(CASES) $(OP_SOURCES)
	mkdir -p $(@D)
	$(FOR_ARM) -DFDMTP_ISA_NEON_DOTPROD $(DOTPROD) -c $(KERNELS) -o $(@D)/dotprod.o
	$(FOR_ARM) -DFDMTP_ISA_NEON_I8MM $(DOTPROD)+i8mm+bf16 -c $(KERNELS) -o $(@D)/i8mm.o
	$(FOR_ARM) -static -pthread $< custom_ops/cpu/*.cc $(KERNELS) $(@D)/*.o -o $@

clean:
	rm -rf .venv build *.egg-info $(OPS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.10 to 3.13 is needed: install one or set PYTHON."; exit 1; }
	$(PYTHON) -m venv .venv

# Without build isolation, the ops are built against the very Paddle that will load them.
$(OPS): $(OP_SOURCES) setup.py pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet "setuptools>=77,<100"
	$(BIN)/pip freeze | grep -Eq '^paddlepaddle[-_](gpu|xpu)' \
		|| $(BIN)/pip install --quiet "paddlepaddle>=3.2.2,<3.4"
	$(BIN)/pip install --quiet --no-build-isolation --editable ".$(DEV)"
	@touch $@ $(if $(DEV),.venv/dev-tools)

.venv/dev-tools: pyproject.toml | $(OPS)
	test $@ -nt $< || $(BIN)/pip install --quiet --no-build-isolation --editable ".[dev]"
	@touch $@
