#!/usr/bin/env bash
# Usage: uv.sh TOOLS ARGUMENT...
# Runs the uv of the environment TOOLS on pip's index, since uv does not read pip's settings.
set -euo pipefail
tools=$1
shift
index=${PIP_INDEX_URL:-$("$tools/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
[[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
# The older releases of PyTorch have no wheels for Python 3.13. Where there is no other, uv fetches one.
[[ $1 != venv ]] || set -- "$@" --python '>=3.10,<3.13'
PATH=$tools/bin:$PATH exec "$tools/bin/uv" "$@"
