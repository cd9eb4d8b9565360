"""The command line. Commands import their dependencies when they run, so that --help is instant."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from gpan.cli.commands import app
from gpan.core.environment import HUGE_PAGES
from gpan.core.errors import InputError, TrainingError, UnknownIdWarning, printable
from gpan.distributed.local import USER_HOME

GC_ALLOCATIONS = 100_000


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted."""
    if USER_HOME in os.environ:  # a job on `gpan head`
        os.environ["HOME"] = os.environ[USER_HOME]
    os.environ.update(HUGE_PAGES)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` closes runs as Ctrl-C does
    # Imports make many objects that never die, and searching them for garbage slows the start and the exit.
    gc.set_threshold(GC_ALLOCATIONS)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.simplefilter("ignore", UnknownIdWarning)  # the commands name those ids themselves
            app(arguments, prog_name="gpan")
    except (InputError, TrainingError, OSError) as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("Warning:", printable(str(message)), file=sys.stderr)
