#!/usr/bin/env bash
# Set up .venv if need be, then train. Arguments are those of `mindspeed-rope pretrain`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

provide .venv 3.12 --constraint constraints.txt --editable .
exec "$root/.venv/bin/python" "$root/scripts/pretrain_gpt.py" "$@"
