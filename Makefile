# Each target does its own set-up, in virtual environments inside this folder.
PYTHON ?= python3
OLDEST := snakemake==8.30.0

.PHONY: example test test-oldest test-newest test-slow lint benchmarks pictures gpu-bundle

example: .venv/.example
	cd example_workflow && ../.venv/bin/snakemake --executor gpuslots -j 8

test: .venv/.dev
	.venv/bin/pytest -n 4 --dist worksteal -m "not slow"

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest -n 3 -m core

test-newest: .venv/.dev
	.venv/bin/pip install --quiet --upgrade --upgrade-strategy eager snakemake
	$(MAKE) test

# PyTorch and its frameworks, conda, Apptainer, gVisor and Slurm. Needs root, Debian's apt, and micromamba for conda-forge.
test-slow: .venv/.dev
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		slurmctld slurmd slurm-client munge busybox-static
	test -x .tools/bin/apptainer || micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge conda apptainer
	test -d .tools/python3.12 || micromamba create -y -q -p $(CURDIR)/.tools/python3.12 -c conda-forge python=3.12
	test -d .tools/gvisor || tests/fetch_gvisor.sh .tools/gvisor
	.venv/bin/pip install --quiet torch==2.13.0 snakemake-executor-plugin-slurm
	.venv/bin/pip install --quiet transformers accelerate lightning wandb
	CI=true .venv/bin/pytest -m slow

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmarks: .venv/.dev
	.venv/bin/python -m benchmarks.simulator
	.venv/bin/python -m benchmarks.waiting
	.venv/bin/python -m benchmarks.makespan --plot docs/makespan.png
	.venv/bin/python -m benchmarks.learning
	.venv/bin/python -m benchmarks.overhead
	.venv/bin/python -m benchmarks.commands
	.venv/bin/python -m benchmarks.watching
	.venv/bin/python -m benchmarks.soak

gpu-bundle: .venv/.dev
	.venv/bin/python -m gpu_bundle.build

pictures: .venv/.dev
	.venv/bin/python -m docs.pictures

.venv/bin/pip .venv-oldest/bin/pip:
	$(PYTHON) -m venv $(patsubst %/bin/pip,%,$@)

.venv/.example: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[example]"
	touch $@

.venv/.dev: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[dev,example]"
	touch $@ .venv/.example

.venv-oldest/.ready: pyproject.toml | .venv-oldest/bin/pip
	.venv-oldest/bin/pip install --quiet --editable . $(OLDEST) hypothesis pytest pytest-timeout pytest-xdist
	touch $@
