#!/usr/bin/env bash
# Usage: linters.sh ENVIRONMENT
# Puts clang-format and clang-tidy 14 in the environment, since each version has its own opinions.
set -euo pipefail
for tool in clang-format clang-tidy; do
    [[ ! -x $1/bin/$tool ]] || continue
    if "$(dirname "$0")/system-packages.sh" "$tool-14" && found=$(command -v "$tool-14"); then
        ln -sf "$found" "$1/bin/$tool"
    else
        "$1/bin/python" -m pip install -q "$tool==14.0.6"
    fi
done
