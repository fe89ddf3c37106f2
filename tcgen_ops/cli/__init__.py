"""The `tcgen` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import signal
import sys
from collections.abc import Sequence

import torch

from tcgen_ops.cli import bench, check, doctor, evaluate, generate, quantize

_COMMANDS = {
    "quantize": quantize,
    "generate": generate,
    "eval": evaluate,
    "bench": bench,
    "check": check,
    "doctor": doctor,
}


def _is_users_to_mend(error: Exception) -> bool:
    """Bad input, too little memory, or a card or driver that the kernels cannot run on."""
    if type(error) is RuntimeError:
        return str(error).startswith("tcgen_ops:") or "can't allocate memory" in str(error)
    return isinstance(error, ValueError | OSError | torch.OutOfMemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tcgen", description="Quantize and run models with FP4 weights.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    args = parser.parse_args(argv)
    # As an exception, termination lets a writer remove what it has begun.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _COMMANDS[args.command].run(args)
    except (ValueError, OSError, RuntimeError) as error:
        if args.traceback or not _is_users_to_mend(error):
            raise
        print(f"tcgen {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"tcgen {args.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
