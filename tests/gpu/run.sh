#!/usr/bin/env bash
# Builds pageweave and tests it on this machine's GPU, with no network. PYTHON names an
# interpreter that has torch, transformers, peft and pytest; nothing is installed into it.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
work=$PWD/build/gpu
results=${RESULTS:-$work}

if ! "$python" bench/has_gpu.py; then
    echo "make test-gpu needs an NVIDIA GPU, and this machine has none." >&2
    exit 1
fi
if ! "$python" -c 'import peft, pytest, torch, transformers'; then
    echo "Set PYTHON to an interpreter that has torch, transformers, peft and pytest." >&2
    exit 1
fi

cmake -S . -B "$work" -DPAGEWEAVE_BENCH=ON -DPython_EXECUTABLE="$(command -v "$python")" >/dev/null
cmake --build "$work" --parallel

# An environment that holds pageweave alone, and sees the packages of the given one.
"$python" -m venv --clear --without-pip "$work/env"
site=$("$work/env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' >"$site/outer.pth"
cmake --install "$work" --component python --prefix "$site" >/dev/null

export SIMGPU_DIR=$work/bench PYTHONPATH=$PWD/bench PAGEWEAVE_TEST_GPU=1 PYTHONUNBUFFERED=1
mkdir -p "$results"
status=0
for part in ${PARTS:-selftest probes tests upstream steps paging experts}; do
    case $part in
    selftest) timeout -s INT 570 "$work/env/bin/python" -m pageweave selftest --json >"$results/selftest.json" ;;
    probes) timeout 110 "$work/env/bin/python" tests/gpu/probe.py --report "$results/probes.json" ;;
    tests) timeout 340 "$work/env/bin/python" -m pytest -v --tb=short --junitxml="$results/tests.xml" ;;
    upstream) timeout 480 "$work/env/bin/python" -m pytest -s --junitxml="$results/upstream.xml" tests/upstream ;;
    steps)
        timeout -s INT 570 "$work/env/bin/python" -m pageweave bench --work steps --steps "${STEPS:-20}" \
            --html "$results/steps.html" | tee "$results/steps.txt"
        ;;
    paging)
        # shellcheck disable=SC2086
        timeout -s INT 570 "$work/env/bin/python" -m pageweave bench --work paging ${JOBS:+--job $JOBS} \
            --html "$results/paging.html" --json >"$results/paging.json"
        ;;
    experts)
        # pageweave's figure comes first and alone, so that the slower peer cannot cost it its time.
        timeout 300 "$work/env/bin/python" -m suite.experts uniform --card real |
            tee "$results/experts.json" &&
            timeout 270 "$work/env/bin/python" -m suite.experts uniform --card real --way peer \
                --warm-up 1 --measured 3 | tee "$results/experts-peer.json"
        ;;
    *) echo "PARTS may name selftest, probes, tests, upstream, steps, paging and experts, not $part." >&2 && false ;;
    esac || status=1
done
echo "The answers are in $results."
exit $status
