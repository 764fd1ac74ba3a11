"""The entry point of the `quantmill` command. It imports nothing slow before it handles Ctrl-C."""

import os
import sys
from collections.abc import Sequence

from quantmill.flows.cli.interrupts import exiting_on_interrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 0 done, 2 bad input or config, 3 a missed gate, 1 anything else."""
    with exiting_on_interrupt(until_exit=arguments is None):
        from quantmill.flows.cli.commands import run_command

        words = list(sys.argv[1:] if arguments is None else arguments)
        if arguments is None and "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
            from quantmill.stages.training.parallel.torchrun import run_rank

            return run_rank(lambda: run_command(words))
        return run_command(words)
