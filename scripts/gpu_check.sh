#!/usr/bin/env bash
# Check this checkout on a CUDA machine, in under 8 minutes and with no network.
#
#   scripts/gpu_check.sh OUT [WHEELS]
#
# OUT gets a log for each step, the benchmark's report and summary.txt. WHEELS is a folder of wheels
# that the machine lacks; they go to a temporary folder, without their dependencies. $PYTHON names
# the interpreter, and $LIMIT the seconds in all. Every step runs; the exit status is 1 if any failed.
set -u

if (($# < 1 || $# > 2)) || [[ $1 == -* ]]; then
    echo "usage: $0 OUT [WHEELS]" >&2
    exit 2
fi
python=${PYTHON:-python}
limit=${LIMIT:-450}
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

# step NAME PERCENT COMMAND...: the command gets at most that share of the limit, and of what is left.
step() {
    local name=$1 seconds=$(((limit * $2 + 99) / 100)) start=$SECONDS status
    ((seconds > limit - start)) && seconds=$((limit > start ? limit - start : 1))
    # An interrupt lets pytest and the benchmark write out what they have.
    timeout --signal=INT --kill-after=5 "$seconds" "${@:3}" >"$out/$name.log" 2>&1 </dev/null
    case $? in
    0) status=ok ;;
    124 | 137) status=TIMEOUT ;;
    *) status=FAILED ;;
    esac
    report "$status" "$name" "$((SECONDS - start)) s"
}

# The last loss of a run, if its log also has a line that matches the pattern.
loss() { grep -qE "$2" "$1" && sed -nE 's/.*loss \S+ -> ([0-9.]+) in .*/\1/p' "$1"; }

if ((${#wheels[@]})); then
    step install 10 "$python" -m pip install --no-index --no-deps --target "$site" "${wheels[@]}"
fi
step machine 10 "$python" -c 'import torch, triton
print("torch", torch.__version__, "triton", triton.__version__)
print(torch.cuda.get_device_properties(0))'
step doctor 15 "$python" -m mindspeed_rope doctor &

# Most of the tests' time goes into compiling kernels, which the workers share out.
workers=()
"$python" -c 'import xdist' &>/dev/null && workers=(-n auto --maxprocesses 12)
pytest=("$python" -m pytest -q -p no:cacheprovider)
step tests 35 "${pytest[@]}" "${workers[@]}" -k cuda --continue-on-collection-errors \
    tests/backends tests/ops tests/runtime
wait

presets=()
for file in configs/*.yaml; do
    name=$(basename "$file" .yaml)
    presets+=("$name")
    train=("$python" -m mindspeed_rope pretrain --preset "$file" --train-iters 20)
    step "$name-fused" 20 "${train[@]}" &
    step "$name-stock" 20 "${train[@]}" --no-rope-fusion &
done
step megatron 25 "${pytest[@]}" tests/megatron/test_dispatcher.py tests/megatron/test_models.py &
if command -v compute-sanitizer >/dev/null; then
    # Inside torch's pooled blocks, an access out of bounds would go unseen.
    step sanitizer 20 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        "${pytest[@]}" -k "triton and cuda" \
        tests/backends/triton/test_rope_kernels.py tests/ops/rope/test_assembly.py \
        tests/ops/norm/test_norm_values.py &
else
    report skipped sanitizer "compute-sanitizer is not on the PATH"
fi
wait

for name in "${presets[@]}"; do
    fused=$(loss "$out/$name-fused.log" 'by back end:.* triton [1-9]')
    stock=$(loss "$out/$name-stock.log" 'by back end: none')
    status=FAILED
    [[ $fused && $stock ]] && awk "BEGIN { exit ($fused - $stock) ^ 2 > ($stock / 1000) ^ 2 }" &&
        status=ok
    report "$status" "$name-losses" "triton ${fused:-none}, stock ${stock:-none}"
done

# Last, so that it has the GPU to itself and all the time that is left.
# Each interface gets an equal part of it, since a cold compile of the peers can outlast any limit.
modules=(dispatcher layers standalone patterns)
for i in "${!modules[@]}"; do
    share=$((100 * (limit - SECONDS) / limit / (${#modules[@]} - i)))
    step "bench-${modules[i]}" "$((share > 0 ? share : 1))" "$python" -m mindspeed_rope bench \
        --device cuda --out "$out/bench/${modules[i]}" --only "${modules[i]}" --device-time
done

! grep -qE '^(FAILED|TIMEOUT)' "$out/summary.txt"
