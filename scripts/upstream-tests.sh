#!/usr/bin/env bash
# Usage: upstream-tests.sh FOLDER
# Puts PyTorch's test_cuda.py in FOLDER, from Debian's source package, with a module that it needs.
set -euo pipefail
[[ ! -e $1/test_cuda.py ]] || exit 0
archive=pytorch_2.6.0+dfsg.orig.tar.xz
checksum=099a9601bc40d67656e75735c44abedb0fbe92d08817852ab7472eebb7e6ddff
cached=${XDG_CACHE_HOME:-$HOME/.cache}/pageweave/$archive

mkdir -p "$1" "$(dirname "$cached")"
if ! sha256sum --status -c <<<"$checksum  $cached" 2>/dev/null; then
    curl -fsSL --retry 3 -o "$cached" "${DEBIAN_MIRROR:-http://deb.debian.org/debian}/pool/main/p/pytorch/$archive"
    sha256sum --quiet -c <<<"$checksum  $cached"
fi
python -m pip install -q --upgrade --target "$1" expecttest
tar -xf "$cached" -C "$1" --strip-components=2 --wildcards --no-wildcards-match-slash '*/test/test_cuda.py'
