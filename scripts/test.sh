#!/usr/bin/env bash
# Set up .venv if need be, then run the tests. Arguments are pytest's.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

provide .venv 3.12 --constraint constraints.txt --editable '.[dev]'
cd "$root"
# Test processes share the cores, and a spinning OpenMP thread would stall the others.
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
# These tests are the CPU's; gpu_check.sh runs the GPU's.
export CUDA_VISIBLE_DEVICES=
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
