"""The `pageweave` command."""

import argparse
import importlib
import sys
from pathlib import Path

import pageweave

from . import _library, doctor

# These have command lines of their own.
_TOOLS = {
    "selftest": ("pageweave.selftest", "check that pageweave works on this machine's GPU"),
    "bench": ("suite", "compare allocators and ways to offload"),
    "simulate": ("pageweave.simulate", "find out, with no GPU, whether a script fits one"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pageweave", description="A CUDA allocator for PyTorch.")
    parser.add_argument("--version", action="version", version=f"pageweave {pageweave.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    path = commands.add_parser("path", help="print the library's path")
    path.set_defaults(run=lambda _: print(_library.PACKAGED))

    check = commands.add_parser("doctor", help="check the GPU, the driver and the packages")
    check.add_argument("--json", action="store_true")
    check.add_argument(
        "--card",
        type=str.lower,
        choices=doctor.traps.CARDS,
        help="check the packages for this GPU",
    )
    check.set_defaults(run=lambda options: doctor.run(options.json, options.card))
    for name, (_, purpose) in _TOOLS.items():
        commands.add_parser(name, help=purpose)
    return parser


def main() -> int:
    if sys.argv[1:2] == ["bench"]:
        # The suite imports its neighbours by their own names, as it does in a checkout.
        sys.path.insert(0, str(Path(__file__).with_name("bench")))
    if sys.argv[1:2] and sys.argv[1] in _TOOLS:
        return int(importlib.import_module(f"{_TOOLS[sys.argv[1]][0]}.command").main(sys.argv[2:]))
    options = _parser().parse_args()
    return int(options.run(options) or 0)


if __name__ == "__main__":
    raise SystemExit(main())
