# PYTHON is 3.11 to 3.13. VENV may be an environment of yours. ARGS go to `pdctl up`, pytest or the kernel check.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := pdserve router prefill_node decode_node kvtransfer

.PHONY: run test test-slow test-setup lint check-kernels stubs reference quantized-reference dev

run:
	@exec $(PYTHON) scripts/install.py $(VENV) --then-up $(ARGS)

# A worker takes whole files, because the tests of a file share clusters.
PYTEST := $(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder

test: test-setup
	$(PYTEST) $(ARGS)

# Chaos, the Kubernetes scenarios, and the other tests that start many processes.
test-slow: test-setup
	$(PYTEST) -m slow $(ARGS)

# Tests start hundreds of processes, which under PYTHONDONTWRITEBYTECODE would each compile the source again.
test-setup: dev
	$(BIN)/python scripts/install_tools.py
	$(BIN)/python -m compileall -q $(PACKAGES) tests

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/generate_stubs.py --check

# Compiles every Triton kernel for each generation of GPU. It needs none, and ARGS="--help" shows how to run a part.
check-kernels: .tools/kernels
	.tools/kernels/bin/python -m scripts.kernel_check $(ARGS)

# Any build of PyTorch will do, since no tensor is computed. Triton must be the cuda extra's, so it goes in last.
.tools/kernels: pyproject.toml constraints.txt
	rm -rf $@
	$(PYTHON) -m venv $@
	$@/bin/python deploy/image/requirements.py --without paddlepaddle > $@/requirements.txt \
	    && $@/bin/pip install -c constraints.txt -r $@/requirements.txt torch==2.13.0 cuda-bindings \
	    && $@/bin/pip install --no-deps $$($@/bin/python deploy/image/requirements.py cuda | grep '^triton') \
	    || { rm -rf $@; exit 1; }

stubs: dev
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/generate_settings_page.py

# Records the outputs of transformers again. PyTorch gets an environment of its own.
reference: .tools/reference quantized-reference
	.tools/reference/bin/python -m tests.reference.make_reference
	.tools/reference/bin/python -m tests.reference.make_processed
	.tools/reference/bin/python -m tests.reference.make_preprocessing
	.tools/reference/bin/python -m tests.reference.make_smolvlm

.tools/reference:
	$(PYTHON) -m venv $@
	$@/bin/python deploy/image/requirements.py video --without paddlepaddle > $@/requirements.txt \
	    && $@/bin/pip install -r $@/requirements.txt torch==2.13.0 torchvision==0.28.0 transformers==5.27.1 \
	    || { rm -rf $@; exit 1; }

# Has each library write its tiny quantized checkpoints again. They need different versions of transformers.
QUANTIZERS := llmcompressor autoawq gptqmodel nvidia-modelopt
llmcompressor := llmcompressor==0.15.0 torch==2.13.0 transformers==5.21.0
autoawq := autoawq==0.2.9 torch==2.13.0 transformers==4.51.3
gptqmodel := gptqmodel==7.7.0 transformers==5.27.1
nvidia-modelopt := nvidia-modelopt==0.49.0 torch==2.13.0 transformers==5.27.1 accelerate requests

quantized-reference: $(QUANTIZERS:%=.tools/quantizers/%)
	for name in $(QUANTIZERS); do TORCH_COMPILE_DISABLE=1 .tools/quantizers/$$name/bin/python -m tests.reference.make_quantized $$name || exit; done
	.tools/quantizers/llmcompressor/bin/python -m tests.reference.make_quantized transformers

.tools/quantizers/%:
	$(PYTHON) -m venv $@
	$@/bin/pip install $($*) || { rm -rf $@; exit 1; }

# Outside clients for benchmarks/outside_clients.py, each in an environment of its own.
.tools/lm-eval:
	$(PYTHON) -m venv $@
	$@/bin/pip install 'lm-eval[api]==0.4.13' accelerate torch==2.13.0 transformers==5.27.1 || { rm -rf $@; exit 1; }

.tools/aiperf:
	$(PYTHON) -m venv $@
	$@/bin/pip install aiperf==0.13.0 || { rm -rf $@; exit 1; }

dev:
	@$(PYTHON) scripts/install.py $(VENV) --dev
