#!/usr/bin/env bash
# Check this checkout on a CUDA machine, in 9 minutes and with no network.
#
#   scripts/gpu_check.sh OUT [WHEELS]
#
# OUT gets a log for each step, the benchmark's report and summary.txt. WHEELS is a folder of wheels
# that the machine lacks; they go to a temporary folder, without their dependencies. $PYTHON names
# the interpreter, and $LIMIT the seconds in all. $PARTS gives them all to "figures" or to "checks".
# Every step runs; the exit status is 1 if any failed.
set -u

if (($# < 1 || $# > 2)) || [[ $1 == -* ]]; then
    echo "usage: $0 OUT [WHEELS]" >&2
    exit 2
fi
python=${PYTHON:-python}
limit=${LIMIT:-540}
parts=${PARTS:-all}
if ! [[ $parts =~ ^(all|figures|checks)$ ]]; then
    echo "PARTS is '$parts'; it must be all, figures or checks" >&2
    exit 2
fi
if ! [[ $limit =~ ^[1-9][0-9]*$ ]]; then
    echo "LIMIT is '$limit'; it must be a whole number of seconds" >&2
    exit 2
fi
if ! python=$(command -v "$python"); then
    echo "there is no '${PYTHON:-python}'; set PYTHON to an interpreter that has torch" >&2
    exit 2
fi
python=$(realpath --no-symlinks "$python")
wheels=()
if (($# == 2)); then
    wheels=("$(realpath -m "$2")"/*.whl)
    [[ -f ${wheels[0]} ]] || { echo "WHEELS is '$2'; it holds no .whl file" >&2; exit 2; }
fi
mkdir -p "$1" && out=$(realpath "$1") && : >"$out/summary.txt" || exit 2
cd "$(dirname "$0")/.." && site=$(mktemp -d) || exit 2
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH}

# The checkout need not be installed, but its version and its compile back end come from metadata.
mkdir "$site/mindspeed_rope-0.dist-info"
sed -nE 's/^version = "(.*)"/Name: mindspeed-rope\nVersion: \1/p' pyproject.toml \
    >"$site/mindspeed_rope-0.dist-info/METADATA"
sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//; s/"//g; p}' pyproject.toml \
    >"$site/mindspeed_rope-0.dist-info/entry_points.txt"

report() { printf '%-8s %-34s %s\n' "$@" | tee -a "$out/summary.txt"; }

# step NAME PERCENT COMMAND...: the command gets that share of the time that is left. Running out of
# it is reported as $late.
step() {
    local name=$1 seconds=$((((limit - SECONDS) * $2 + 99) / 100)) start=$SECONDS status
    # An interrupt lets pytest and the benchmark write out what they have.
    timeout --signal=INT --kill-after=5 "$((seconds > 0 ? seconds : 1))" "${@:3}" \
        >"$out/$name.log" 2>&1 </dev/null
    case $? in
    0) status=ok ;;
    124 | 137) status=${late:-TIMEOUT} ;;
    *) status=FAILED ;;
    esac
    report "$status" "$name" "$((SECONDS - start)) s"
}

# verdict NAME DETAIL COMMAND...
verdict() { if "${@:3}"; then report ok "$1" "$2"; else report FAILED "$1" "$2"; fi; }

# Both steps take the headline cases first and save as they go, so one that is cut short is no loss.
figures() {
    local bench=("$python" -m mindspeed_rope bench --device cuda) table=$out/bench/bench.md
    local cores wrong cases
    cores=$(nproc)
    rm -f "$out"/bench/bench.*
    # Compiling takes far longer than timing, and only timing needs the GPU to itself.
    late=partial step compile "$1" "${bench[@]}" --threads 1 --compile-only $((cores < 12 ? cores : 12))
    late=partial step bench "$2" "${bench[@]}" --threads 1 --device-time --patience 60 --out "$out/bench"
    cases=$(grep -cs '"ours": [0-9]' "$out/bench/bench.json") wrong=$(grep -cs '^Failed\|values differ' "$table")
    verdict figures "${cases:-0} cases timed, ${wrong:-0} notes of failures or wrong values" \
        test "${cases:-0}" -gt 0 -a "${wrong:-0}" -eq 0
}

# The last loss of a run, if its log also has a line that matches the pattern.
loss() { grep -qE "$2" "$out/$1.log" && sed -nE 's/.*loss \S+ -> ([0-9.]+) in .*/\1/p' "$out/$1.log"; }

close() { [[ $1 && $2 ]] && awk "BEGIN { exit ($1 - $2) ^ 2 > ($2 / 1000) ^ 2 }"; }

presets() {
    local file name train run layers=local runs=() fused stock
    "$python" -c 'import importlib.util as u; exit(not u.find_spec("transformer_engine"))' >/dev/null &&
        layers=transformer_engine
    for file in configs/*.yaml; do
        name=$(basename "$file" .yaml)
        train=("$python" -m mindspeed_rope pretrain --preset "$file" --train-iters 20)
        train+=(--transformer-impl "$layers")
        step "$name-stock" "$1" "${train[@]}" --no-rope-fusion &
        step "$name-triton" "$1" "${train[@]}" --rope-backend triton &
        runs+=("$name-triton")
        if grep -q '^multi-latent-attention: true' "$file"; then
            step "$name-default" "$1" "${train[@]}" & # This runs Megatron's own kernels.
            runs+=("$name-default")
        fi
    done
    wait
    for run in "${runs[@]}"; do
        [[ $run == *-triton ]] && fused='by back end:.* triton [1-9]' || fused='by back end:'
        fused=$(loss "$run" "$fused") stock=$(loss "${run%-*}-stock" 'by back end: none')
        verdict "$run-loss" "${fused:-none}, stock ${stock:-none}, $layers layers" close "$fused" "$stock"
    done
}

checks() {
    # Most of the tests' time goes into compiling kernels, which xdist's workers share out.
    local pytest=("$python" -m pytest -q -p no:cacheprovider --continue-on-collection-errors)
    local many=() few=()
    export OMP_NUM_THREADS=1
    "$python" -c 'import xdist' &>/dev/null && many=(-n auto --maxprocesses 12) few=(-n 4)
    step doctor 90 "$python" -m mindspeed_rope doctor &
    (presets 90) &
    step tests 95 "${pytest[@]}" "${many[@]}" -k cuda tests/backends tests/ops tests/runtime &
    step megatron 95 "${pytest[@]}" "${few[@]}" \
        tests/megatron/test_{layer_fusion,mla_layer,dispatcher,models}.py &
    if command -v compute-sanitizer >/dev/null; then
        # Inside torch's pooled blocks, an access out of bounds would go unseen.
        step sanitizer 95 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer \
            --error-exitcode 1 "${pytest[@]}" -k "triton and cuda" \
            tests/backends/triton/test_rope_kernels.py tests/ops/rope/test_regions.py \
            tests/ops/norm/test_{norm,residual}_values.py &
    else
        report skipped sanitizer "compute-sanitizer is not on the PATH"
    fi
    wait
}

if ((${#wheels[@]})); then
    step install 10 "$python" -m pip install --no-index --no-deps --target "$site" "${wheels[@]}"
fi
step machine 10 "$python" -c 'import torch, triton
print("torch", torch.__version__, "triton", triton.__version__)
print(torch.cuda.get_device_properties(0))'
case $parts in
all) figures 22 42; checks ;;
figures) figures 40 96 ;;
checks) checks ;;
esac

! grep -qE '^(FAILED|TIMEOUT)' "$out/summary.txt"
