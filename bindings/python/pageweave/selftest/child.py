"""What runs inside a check's process: one function, whose answer or problem goes to a file."""

import faulthandler
import gc
import json
import pkgutil
import resource
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from . import problems, simulation


def answer(order: dict[str, Any]) -> dict[str, Any]:
    try:
        with simulation.supply(order["simulation"]):
            task = pkgutil.resolve_name(f"{__package__}.{order['task']}")
            return {"answer": task(**order["arguments"])}
    except Exception as error:
        traceback.print_exc()
        return {
            "problem": problems.cause_of(error),
            "refused": isinstance(error, problems.RefusedError),
        }


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    # The parent sends this just before it ends a process that hangs, to learn where it hangs.
    faulthandler.register(signal.SIGUSR1)
    Path(sys.argv[2]).write_text(json.dumps(answer(json.loads(sys.argv[1]))))
    # Or the interpreter would collect all of PyTorch's modules as it exits, which is slow.
    gc.freeze()


if __name__ == "__main__":
    main()
