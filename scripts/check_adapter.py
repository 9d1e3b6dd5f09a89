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
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        print(_adapter.translation_unit(), file=unit, flush=True)
        commands = [["c++", "-fsyntax-only", *flags, unit.name]]
        if options.tidy:
            commands.append(
                ["clang-tidy", "--quiet", "--config-file=.clang-tidy", unit.name, "--", *flags]
            )
        return any(subprocess.call(command) for command in commands)


if __name__ == "__main__":
    sys.exit(main())
