"""Engines for the tests of the benchmarks' harness. Each process imports this module, so it imports little."""

import os
import threading
import time


def noting(log, name, first):
    """Notes each call's input. Its second thread never rests, as an idle engine's would not, and notes that too."""
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def spin():
        while True:
            os.write(file, f"{name} spins\n".encode())
            time.sleep(0.001)

    def run(value):
        os.write(file, f"{name} {value}\n".encode())
        time.sleep(0.005)
        return {"process": os.getpid(), "value": value}

    threading.Thread(target=spin, daemon=True).start()
    return run


def hoarding(mebibytes, first):
    hoard = b"x" * (mebibytes << 20)
    return lambda value: len(hoard)


def broken(first):
    raise RuntimeError("no such model")
