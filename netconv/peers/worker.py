"""A child process that runs ONNX Runtime, which some valid models crash."""

import atexit
import itertools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from netconv.base.errors import NetconvError
from netconv.ir.types import Array
from netconv.peers.runner import RefusedError, Runner
from netconv.runtime.device.helpers import child_calling


class CrashError(RefusedError):
    """The engine ended its process."""


class _Worker:
    """The child process. One serves all runners, since starting it takes longer than most runs."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.dropped: list[int] = []  # the runners that the child may forget
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[int] = set()
        atexit.register(self._stop)

    def run(self, number: int, load: Callable[[], Runner], inputs: Mapping[str, Array]) -> list[Array]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
                self._process = subprocess.Popen(**child_calling(serve), **pipes, stderr=subprocess.DEVNULL)
            dropped = {self.dropped.pop() for _ in range(len(self.dropped))}
            answer = self._ask((number, None if number in self._loaded else load, dict(inputs), dropped))
            self._loaded -= dropped
            if isinstance(answer, NetconvError):
                raise answer
            self._loaded.add(number)
            return list(answer)

    def _ask(self, request: object) -> Any:
        assert self._process is not None
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        try:
            pickle.dump(request, requests)
            requests.flush()
            return pickle.load(answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            self._stop()
            raise CrashError("ONNX Runtime crashes on the model.") from error
        except BaseException:
            self._stop()  # or the next request would get this one's answer
            raise

    def _stop(self) -> None:
        process, self._process = self._process, None
        self._loaded.clear()
        if process is not None:
            process.kill()
            process.communicate()


@cache
def _worker_of(process_id: int) -> _Worker:
    """One worker for each process, since a forked process must not share its parent's pipes."""
    return _Worker()


def in_child_process(load: Callable[[], Runner]) -> Runner:
    """The runner that `load` makes, in the child. `load` must be picklable, and is called at the first run."""
    worker = _worker_of(os.getpid())
    number = next(worker.numbers)

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        return worker.run(number, load, inputs)

    weakref.finalize(run, worker.dropped.append, number)
    return run


def serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints stays out of the answers
    runners: dict[int, Runner] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        number, load, inputs, dropped = pickle.load(sys.stdin.buffer)
        runners = {key: runner for key, runner in runners.items() if key not in dropped}
        answer: list[Array] | NetconvError
        try:
            if load:
                runners[number] = load()
            answer = runners[number](inputs)
        except NetconvError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
        del load, inputs, answer
