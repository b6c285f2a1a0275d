# PYTHON is 3.11 to 3.13. VENV may be an environment of yours. ARGS go to `pdctl up` or to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint stubs reference dev

run:
	@exec $(PYTHON) scripts/install.py $(VENV) --then-up $(ARGS)

test: dev
	$(BIN)/python scripts/install_tools.py
	$(BIN)/python -m pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/generate_stubs.py --check

stubs: dev
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/generate_settings_page.py

# Records the outputs of transformers again. PyTorch gets an environment of its own.
reference: .tools/reference
	.tools/reference/bin/python -m tests.reference.make_reference
	.tools/reference/bin/python -m tests.reference.make_processed

.tools/reference:
	$(PYTHON) -m venv $@
	$@/bin/pip install torch==2.13.0 transformers==5.27.1 || { rm -rf $@; exit 1; }

# Outside clients for benchmarks/outside_clients.py, each in an environment of its own.
.tools/lm-eval:
	$(PYTHON) -m venv $@
	$@/bin/pip install 'lm-eval[api]==0.4.13' accelerate torch==2.13.0 transformers==5.27.1 || { rm -rf $@; exit 1; }

.tools/aiperf:
	$(PYTHON) -m venv $@
	$@/bin/pip install aiperf==0.13.0 || { rm -rf $@; exit 1; }

dev:
	@$(PYTHON) scripts/install.py $(VENV) --dev
