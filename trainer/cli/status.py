"""Turns the failures that we explain into a line and an exit status."""

import signal
import sys
from collections.abc import Callable

from trainer.errors import BadInput, Interrupted, TrainerError


def exit_status(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except Interrupted as error:
        print(error, file=sys.stderr)
        return 128 + error.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except TrainerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
