#!/usr/bin/env bash
# Put the frameworks that tests/frameworks runs into .venv/frameworks, without their dependencies.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# 0.7.0 is a verl that has a Qwen-VL model of its own.
wheels=(mcore-bridge==1.8.0 megatron-bridge==0.8.0 mbridge==0.15.1 verl==0.7.0)
folder=$root/.venv/frameworks

provide .venv 3.12 --constraint constraints.txt --editable '.[dev]'
if [[ $(cat "$folder/installed" 2>/dev/null) != "${wheels[*]}" ]]; then
    rm -rf "$folder"
    "$root/.venv/bin/python" -m pip install --quiet --no-deps --no-compile --target "$folder" \
        "${wheels[@]}"
    echo "${wheels[*]}" >"$folder/installed"
fi
