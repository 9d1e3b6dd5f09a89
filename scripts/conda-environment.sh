#!/usr/bin/env bash
# Usage: conda-environment.sh PREFIX PACKAGE...
# Makes PREFIX an environment with these packages from conda-forge, unless it is one.
set -euo pipefail
prefix=$1
shift
[[ $* != "$(cat "$prefix/installed.txt" 2>/dev/null)" ]] || exit 0
if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "This needs $* from conda-forge: install micromamba, mamba or conda." >&2
    exit 1
fi
echo "Setting up $prefix"
rm -rf "$prefix"
"$installer" create -y -q -p "$prefix" --override-channels -c conda-forge "$@"
echo "$*" >"$prefix/installed.txt"
