"""The `pageweave` command."""

import argparse

import pageweave

from . import _library


def _path(_: argparse.Namespace) -> int:
    print(_library.PACKAGED)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="pageweave", description="A CUDA allocator for PyTorch.")
    parser.add_argument("--version", action="version", version=f"pageweave {pageweave.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("path", help="print the library's path").set_defaults(run=_path)
    options = parser.parse_args()
    return int(options.run(options))


if __name__ == "__main__":
    raise SystemExit(main())
