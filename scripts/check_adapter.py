"""Compiles the installed adapter's sources with warnings as errors, against this PyTorch."""

import argparse
import subprocess
import sys
import tempfile

from pageweave import _adapter


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tidy", action="store_true", help="run clang-tidy too")
    options = parser.parse_args()

    flags = [*_adapter.compile_flags(_adapter.this_torch()), "-Wall", "-Wextra", "-Werror"]
    failed = False
    for unit in _adapter.UNITS:
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as source:
            print(_adapter.translation_unit(unit), file=source, flush=True)
            tidy = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", source.name, "--"]
            commands = [["c++", "-fsyntax-only", source.name], *([tidy] if options.tidy else [])]
            failed |= any(subprocess.call([*command, *flags]) for command in commands)
    return failed


if __name__ == "__main__":
    sys.exit(main())
