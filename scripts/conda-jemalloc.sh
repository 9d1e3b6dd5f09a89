#!/usr/bin/env bash
# Usage: conda-jemalloc.sh PREFIX
# Makes PREFIX a conda environment with conda-forge's jemalloc in it, unless it is one.
set -euo pipefail
[[ ! -e $1/lib/libjemalloc.so.2 ]] || exit 0
if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "The tests need conda-forge's jemalloc: install micromamba, mamba or conda." >&2
    exit 1
fi
"$installer" create -y -q -p "$1" --override-channels -c conda-forge libjemalloc
