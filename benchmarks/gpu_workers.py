"""Child processes that work in steps, and a schedule in which they prepare side by side and are timed one at a time."""

import contextlib
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time

from netconv.runtime.device.helpers import child_calling

KEPT_LINES = 20


class Worker:
    """Runs a generator in a process of its own. A step ends at a `yield`, and the process is idle until the next."""

    def __init__(self, generator, *arguments):
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115, it lives as long as the process
        call = child_calling(serve, generator.__module__, generator.__name__, json.dumps(arguments))
        self._process = subprocess.Popen(
            **call, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, bufsize=0
        )

    def start_step(self):
        with contextlib.suppress(BrokenPipeError):  # `answer` reports it
            self._process.stdin.write(b"\n")

    def answer(self, seconds=None):
        """Returns the dictionary that the step yields, or one with the key "failed"."""
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self._process.kill()  # or it would work on while others are timed
            return {"failed": "it ran out of time", "messages": self.messages()}
        if line := self._process.stdout.readline():
            return json.loads(line)
        return {"failed": f"it ended with status {self._process.wait()}", "messages": self.messages()}

    def step(self, seconds=None):
        self.start_step()
        return self.answer(seconds)

    def messages(self):
        self._log.seek(0)
        return self._log.read().splitlines()[-KEPT_LINES:]

    def close(self):
        with self._log, self._process:
            self._process.kill()


def serve(module, name, arguments):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints stays out of the answers
    steps = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    for _ in sys.stdin:
        print(json.dumps(next(steps)), file=answers, flush=True)


def run_side_by_side(generator, jobs, seconds):
    """Yields each job with its result, which is its first answer that is not empty.

    A job's steps alternate. The first runs beside those of the other jobs, the second while they are all idle, and so
    on. A job that fails, or whose step takes longer than `seconds`, does not stop the others.
    """
    workers = {number: Worker(generator, job) for number, job in enumerate(jobs)}

    def finish(number, result):
        worker = workers.pop(number)
        result["messages"] = worker.messages()
        worker.close()
        return jobs[number], result

    try:
        while workers:
            deadline = time.monotonic() + seconds
            for worker in workers.values():
                worker.start_step()
            for number in list(workers):
                if result := workers[number].answer(max(deadline - time.monotonic(), 0)):
                    yield finish(number, result)
            for number in list(workers):
                if result := workers[number].step(seconds):
                    yield finish(number, result)
    finally:
        for worker in workers.values():
            worker.close()
