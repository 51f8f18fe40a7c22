"""Run a function on many items at once, in other processes.

The compiler holds the GIL, so threads would not help. Python's own pools do not fit either:
`fork` would inherit the caller's CUDA state and locks, and `spawn` runs the user's main script
again in every worker. So one fresh interpreter, the supervisor, imports PyTorch and the compiler
once, and forks the workers from itself.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_MOST_WORKERS = 32  # Each needs some hundred megabytes of its own while it compiles.


def in_parallel(
    function: Callable[[_Item], _Answer], items: Sequence[_Item], workers: int | None = None
) -> Generator[_Answer, None, None]:
    """Like `map`, on `workers` processes that see no GPU. The first exception is raised here.

    The first item is done before the workers start. The function, the items and the answers are
    pickled, so none may be defined in `__main__`.
    """
    workers = min(workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS), len(items))
    if workers <= 1:
        yield from map(function, items)
        return
    with _supervisor() as process:
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:  # Reading reports its death.
            pickle.dump((function, list(items), workers), process.stdin)
        for _ in items:
            try:
                answer, error = pickle.load(process.stdout)
            except EOFError:
                raise RuntimeError(
                    f"the process that compiles kernels ended with status {process.wait()}"
                ) from None
            if error is not None:
                raise error
            yield answer


@contextlib.contextmanager
def _supervisor() -> Iterator["subprocess.Popen[bytes]"]:
    """Start the supervisor, and end it with all its workers on the way out, even after Ctrl-C."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "CUDA_VISIBLE_DEVICES": "",  # CUDA does not survive a fork.
        "OMP_NUM_THREADS": "1",  # Nor does a pool of threads.
    }
    # The answers get stdout to themselves before any import has a chance to print. The current
    # folder is taken off the path, since the caller's own path need not hold it.
    program = (
        "import os, sys; sys.path[:] = filter(None, sys.path); pipe = os.dup(1); os.dup2(2, 1); "
        f"from {__name__} import _supervise; _supervise(pipe)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _supervise(pipe: int) -> None:
    """Read the job from stdin, and write a pair (answer, error) to `pipe` for each item."""
    with contextlib.suppress(ImportError):  # Then each compile reports what is missing.
        importlib.import_module("bwkernels.dsl")
    function, items, workers = pickle.load(sys.stdin.buffer)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        with open(pipe, "wb") as answers:
            for outcome in _outcomes(pool, function, items):
                pickle.dump(outcome, answers)
                answers.flush()
    except BrokenPipeError:
        pass  # The caller was killed.
    finally:
        pool.shutdown(cancel_futures=True)


def _outcomes(
    pool: ProcessPoolExecutor, function: Callable[[_Item], _Answer], items: Sequence[_Item]
) -> Iterator[tuple[_Answer | None, BaseException | None]]:
    # A first compile imports more of the compiler and probes the CUDA driver. The workers inherit
    # that if it is done here, and else all do it at the same time and hold each other up.
    try:
        first = function(items[0]), None
    except Exception as failure:
        yield None, failure
        return
    futures = [pool.submit(function, item) for item in items[1:]]
    yield first
    for future in futures:
        error = future.exception()
        yield None if error else future.result(), error
