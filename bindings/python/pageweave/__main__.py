"""The `pageweave` command."""

import argparse

import pageweave

from . import _library, doctor


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pageweave", description="A CUDA allocator for PyTorch.")
    parser.add_argument("--version", action="version", version=f"pageweave {pageweave.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    path = commands.add_parser("path", help="print the library's path")
    path.set_defaults(run=lambda _: print(_library.PACKAGED))

    check = commands.add_parser("doctor", help="check the card, the driver and the packages")
    check.add_argument("--json", action="store_true")
    check.add_argument(
        "--card", type=str.lower, choices=doctor.traps.CARDS, help="check the packages for this card"
    )
    check.set_defaults(run=lambda options: doctor.run(options.json, options.card))
    return parser


def main() -> int:
    options = _parser().parse_args()
    return int(options.run(options) or 0)


if __name__ == "__main__":
    raise SystemExit(main())
