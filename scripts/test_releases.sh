#!/usr/bin/env bash
# Compare patched with stock on each older Megatron wheel, or on the releases that are named.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"

# Python 3.11 resolves to this release, so it gets a whole environment of its own, and `doctor`.
on_python_3_11=0.16.1

check() {
    local python=.venv/bin/python folder=$root/.venv/releases/$1
    if [[ $1 == "$on_python_3_11" ]]; then
        python=.venv-3.11/bin/python
        provide .venv-3.11 3.11 torch==2.13.0 "megatron-core==$1" pytest hypothesis --editable .
        "$python" -m mindspeed_rope doctor
    else
        if [[ ! -e $folder/megatron/__init__.py ]]; then
            "$python" -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder" \
                "megatron-core==$1"
            # As a namespace package, it would borrow the installed release's megatron.training.
            touch "$folder/megatron/__init__.py"
        fi
        export PYTHONPATH=$folder
    fi
    EXPECTED_MEGATRON=$1 "$python" -m pytest -q -p no:cacheprovider --disable-warnings tests/megatron \
        -k "not transformers"
}

# 0.15 builds a CUDA extension as it is imported, and asks a GPU for its architecture.
export OMP_NUM_THREADS=1 TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-8.0}
provide .venv 3.12 --constraint constraints.txt --editable '.[dev]'
if (($# == 1)); then
    check "$1"
    exit
fi

(($#)) || set -- "$on_python_3_11" 0.12.1 0.13.1 0.14.0 0.15.3 0.17.1 0.18.2 0.19.2 0.20.1
printf '%s\n' "$@" | xargs -P 2 -n 1 bash -c '
    if log=$(scripts/test_releases.sh "$0" 2>&1); then
        echo "megatron-core $0: $(tail -n 1 <<<"$log")"
    else
        printf "%s\nmegatron-core %s: FAILED\n" "$log" "$0"
        exit 1
    fi'
