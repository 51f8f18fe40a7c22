"""What every command needs. Progress and errors go to stderr, so stdout holds only the answer."""

import argparse
import sys
from collections.abc import Callable


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def say(message: str) -> None:
    erase = "\x1b[K" if sys.stderr.isatty() else ""
    print(erase + message, file=sys.stderr, flush=True)


def status(message: str) -> None:
    """A line that the next one replaces; a log has no use for it."""
    if sys.stderr.isatty():
        print(f"\x1b[K{message}", end="\r", file=sys.stderr, flush=True)


def guarded(command: Callable[[], int]) -> int:
    """The command's exit status, with a message in place of a traceback for what users can mend."""
    try:
        return command()
    except (ValueError, RuntimeError, OSError) as error:
        say(f"bwkernels: error: {error}")
        return 2
    except KeyboardInterrupt:
        say("bwkernels: interrupted")
        return 130
