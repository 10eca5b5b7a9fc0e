PYTHON ?= python3
# `make install DEVICE=cuda` builds for the GPU nodes from a login node that has no GPU.
DEVICE ?= $(shell { test -e /dev/nvidiactl || nvidia-smi -L; } >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
TORCHX = $(BIN)/torchx run -s local_cwd
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 20

ifeq ($(DEVICE),cpu)
FBGEMM := ./packaging/fbgemm-cpu
RANKS := 2
else
RANKS := 1
endif

REQUEST := {"shared": {"user": 3, "time": "2024-01-15 09:30:00", "site": "site-4", "country": "country-7", "device": "device-0"}, "rows": [{"item": 7, "category": "category-1", "brand": "brand-5", "slot": 0, "price": 21.5}]}

.PHONY: install demo test test-quick test-slow test-oldest test-gpu lint wheel docs

install: .venv/installed

.venv/installed: pyproject.toml packaging/fbgemm-cpu/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(FBGEMM) -e ".[dev]"
	touch $@

demo: install
	rm -rf runs/demo
	$(BIN)/prectr synth --rows 120000 --features 5000 --out runs/demo/log.csv
	head -n 100001 runs/demo/log.csv | cut -d, -f2- > runs/demo/unlabelled.csv
	sed -n '1p;100002,103001p' runs/demo/log.csv > runs/demo/labelled.csv
	sed -n '1p;103002,$$p' runs/demo/log.csv > runs/demo/later.csv
	$(TORCHX) prectr.pretrain -j 1x$(RANKS) -- runs/demo/unlabelled.csv --out runs/demo/pretrained
	$(TORCHX) prectr.finetune -j 1x$(RANKS) -- runs/demo/labelled.csv --test runs/demo/later.csv --label click --pretrained runs/demo/pretrained --out runs/demo/run
	@printf '\n%s\n  %s\n%s\n  %s\n' "To serve this model:" "$(BIN)/prectr serve runs/demo/run" \
	  "Then, in another terminal:" "curl http://127.0.0.1:8000/predict -d '$(subst ",\",$(REQUEST))'"

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

# The oldest supported torch, TorchRec and FBGEMM get an environment of their own.
test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST)

.venv-oldest/installed: OLDEST = $(shell $(PYTHON) launch/versions.py)
.venv-oldest/installed: pyproject.toml launch/versions.py
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install $(FBGEMM) -e ".[dev]" torch==$(word 1,$(OLDEST)) torchrec==$(word 2,$(OLDEST))
	.venv-oldest/bin/pip install --no-deps fbgemm-gpu$(if $(FBGEMM),-cpu)==$(word 3,$(OLDEST))
	touch $@

# This installs nothing, so it works without a network. It takes .venv's packages, or else PYTHON's.
test-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m prectr.benchmarks.gpu_report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	rm -rf build dist
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist/cpu packaging/fbgemm-cpu

docs: install
	$(BIN)/python -m prectr.launch.reference > docs/settings.md
