PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/installed

SCALE ?= laptop
SEEDS ?= 1
CLUSTER ?= slurm.yaml
# The shell reads these from the environment, so that a path may hold spaces and quotes.
export DATA EXTERNAL OUT CLUSTER
STUDIES := $(patsubst experiments/%/study.yaml,%,$(wildcard experiments/*/study.yaml))
REPRODUCE = $(BIN)/fundus reproduce scale=$(SCALE) seeds=$(SEEDS) \
	$(if $(DATA),datamodule=$$([ -d "$$DATA" ] && echo folders || echo table) "datamodule.path=$$DATA") \
	$(if $(EXTERNAL),"external.path=$$EXTERNAL") \
	$(if $(filter-out local,$(LAUNCHER)),launcher=$(LAUNCHER) "launcher.file=$$CLUSTER") $(ARGS)

.PHONY: help install demo reproduce-table3 reproduce test test-slurm test-published test-lowest lint format wheel-check
.PHONY: gpu-check bench bench-quality bench-gpu constraints

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-17s %s\n", $$1, $$2}' Makefile

install: $(ENV) ## Make the environment in .venv

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: $(ENV) ## Train on phantoms, screen a few, and say where the report is
	$(BIN)/fundus train experiment=demo datamodule.save_to=runs/demo/phantoms out=runs/demo/train
	@mkdir -p runs/demo/new
	@awk -F, '$$3 == "test" && n++ < 8 {print $$1}' runs/demo/train/predictions.csv | \
		while read name; do [ -e runs/demo/new/$$name ] || cp runs/demo/phantoms/$$name runs/demo/new; done
	$(BIN)/fundus predict bundle=runs/demo/train/bundle images=runs/demo/new out=runs/demo/screen
	@echo "Open the report: $(CURDIR)/runs/demo/train/report.html"

reproduce-table3: $(ENV) ## Print the ultra-wide-field paper's Table 3; DATA=sheet SCALE=paper SEEDS=3 LAUNCHER=slurm
	@$(REPRODUCE) study=uwf table=3 $(if $(OUT),"out=$$OUT/uwf")

reproduce: $(ENV) ## Run every study, with the same variables; EXTERNAL=sheet for a second cohort
	@failed=; for study in $(STUDIES); do \
		$(REPRODUCE) study=$$study $(if $(OUT),"out=$$OUT/$$study"); \
		case $$? in 0) ;; 130) exit 130;; *) failed="$$failed $$study";; esac; \
	done; [ -z "$$failed" ] || { echo "Not complete:$$failed" >&2; exit 1; }

test: $(ENV) ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slurm: $(ENV) ## Start a Slurm on this machine, test the launcher on it, and stop it
	tests/with-slurm $(BIN)/pytest -m slurm

test-published: $(ENV) ## Give each published backbone a training step at its published size
	$(BIN)/pytest -m published

test-lowest: $(ENV) ## Run the tests with every direct dependency at its lower bound, in .venv-lowest
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --python .venv-lowest --resolution lowest-direct --extra tensorboard --extra dashboard \
		--output-file .venv-lowest/lowest.txt pyproject.toml
	$(BIN)/uv pip install --python .venv-lowest --constraint .venv-lowest/lowest.txt --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadfile

lint: $(ENV) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(ENV) ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

wheel-check: $(ENV) ## Install a built wheel outside the checkout, and train with it
	.ci/wheel-check

gpu-check: $(ENV) ## Train every model on a GPU in mixed precision, and hold it against the CPU
	$(BIN)/python -m experiments.gpu_check

bench: $(ENV) ## Measure speed and memory against a plain PyTorch loop; ONLY=name for one, PHOTOS=folder or DATA=sheet for yours
	$(BIN)/python -m experiments.benchmarks $(ONLY) $(if $(PHOTOS),--photographs "$(PHOTOS)") $(if $(DATA),--sheet "$$DATA")

bench-quality: $(ENV) ## Train each recipe and the baseline on DATA=sheet, for hours, resumably; ARGS=--help for more
	$(BIN)/python -m experiments.quality_benchmark "$$DATA" $(ARGS)

bench-gpu: $(ENV) ## Time an epoch of one backbone on a GPU: the next that has no result, or BACKBONE=name
	$(BIN)/python -m experiments.gpu_benchmark $(BACKBONE)

constraints: $(ENV) ## Record the environment's versions in constraints.txt
	{ echo "# The versions that the tests ran with. Written by make constraints."; \
		$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)'; } > constraints.txt
