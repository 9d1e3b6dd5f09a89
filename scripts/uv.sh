#!/usr/bin/env bash
# Usage: uv.sh TOOLS ARGUMENT...
# Runs the uv of the environment TOOLS on pip's index, since uv does not read pip's settings.
set -euo pipefail
tools=$1
shift
index=${PIP_INDEX_URL:-$("$tools/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
[[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
if [[ $1 == venv ]]; then
    # The tools' own Python, unless it is 3.13 or newer, for which the older releases of PyTorch have
    # no wheels. Then uv finds or fetches another.
    python=$tools/bin/python
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' || python='>=3.10,<3.13'
    set -- "$@" --python "$python"
fi
PATH=$tools/bin:$PATH exec "$tools/bin/uv" "$@"
