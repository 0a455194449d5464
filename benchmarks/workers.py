"""Child processes that work in steps, and a schedule in which they prepare side by side and are timed one at a time."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time

KEPT_LINES = 20


class Worker:
    """Runs a generator in a process of its own. A step ends at a `yield`, and the process is idle until the next."""

    def __init__(self, generator, *arguments):
        from netconv.runtime.device.helpers import child_calling  # here, so that a peer's process loads no OpenCL

        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115, it lives as long as the process
        with tempfile.TemporaryFile() as task:
            pickle.dump((generator, arguments), task)
            task.seek(0)
            # With a process group of its own, a stopped worker is ended by the system if this process is killed.
            self._process = subprocess.Popen(
                **child_calling(serve, task.fileno()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[task.fileno()],
                process_group=0,
            )

    def start_step(self):
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `answer` reports it
            os.write(self._process.stdin.fileno(), b"\n")

    def stop(self):
        """Stops all its threads until the next step. Those of an idle engine would spin, and slow the others."""
        self._process.send_signal(signal.SIGSTOP)
        if self._process.returncode is None:  # the signal takes a moment to reach every thread
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def answer(self, seconds=None):
        """Returns the dictionary that the step yields, or one with the key "failed"."""
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self._process.kill()  # or it would work on while others are timed
            return {"failed": "it ran out of time", "messages": self.messages()}
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(self._process.stdout)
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


def serve(descriptor):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints stays out of the answers
    with open(int(descriptor), "rb") as task:
        generator, arguments = pickle.load(task)
    steps = generator(*arguments)
    for _ in sys.stdin:
        pickle.dump(next(steps), answers)
        answers.flush()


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
