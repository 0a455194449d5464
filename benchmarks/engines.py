"""Times engines beside each other: each in a process of its own, in alternating rounds, on inputs that change.

An engine is a function that takes the first input, loads a model, and returns a function that runs one input. It is
pickled, so it must be a `partial` of a function that can be imported, and not one of `__main__`:

    ours, theirs = measure([partial(netconv_engine, path), partial(onnxruntime_engine, path)], inputs)
    print(ours.ms, speed(ours, theirs))

Each engine imports its library itself, so that no process holds the threads or the memory of another's.
"""

import contextlib
import copy
import itertools
import re
import resource
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workers import Worker
from netconv.base.cores import usable_cores

ROUNDS = 9
SECONDS = 0.15  # the least that an engine is timed for in a round
WARM_UP_SHARE = 0.3  # of that time, before it. The other engines have emptied the caches.
PATIENCE = 600  # seconds, for loading or for a round


class EngineError(Exception):
    """An engine's process has failed or hangs."""


@dataclass(frozen=True)
class Measurement:
    rounds: list[float]  # the milliseconds of a call, in each round
    outputs: object  # for the first input. Outputs by name become a list.
    peak_mib: float  # resident, from the start of the process

    @property
    def ms(self):
        return statistics.median(self.rounds)


def speed(ours, *peers):
    """Our speed over that of the fastest peer. Times are compared within each round, since the machine drifts."""
    return min(float(np.median(np.divide(peer.rounds, ours.rounds))) for peer in peers)


def measure(engines, inputs, rounds=None, seconds=None):
    """Returns a `Measurement` for each engine. Only one process runs at a time, and the others are stopped.

    With `seconds=0`, a round is one pass through the inputs with no warming up, which suits calls of a second.
    """
    with contextlib.ExitStack() as cleanup:
        workers, outputs = [], []
        for engine in engines:
            workers.append(Worker(_steps, engine, inputs, SECONDS if seconds is None else seconds))
            cleanup.callback(workers[-1].close)
            outputs.append(_turn(workers[-1], engine)["outputs"])
        answers = [list(map(_turn, workers, engines)) for _ in range(rounds or ROUNDS)]
    return [
        Measurement([answer["ms"] for answer in own], first, own[-1]["peak_mib"])
        for first, *own in zip(outputs, *answers, strict=True)
    ]


def fill_cache(engine, inputs):
    """Runs the engine once, so that building its kernels does not count toward a later process's peak memory."""
    with contextlib.closing(Worker(_steps, engine, inputs[:1], 0)) as worker:
        _turn(worker, engine)


def _turn(worker, engine):
    answer = worker.step(PATIENCE)
    if "failed" in answer:
        raise EngineError("\n".join([f"{engine}: {answer['failed']}", *answer["messages"]]))
    worker.stop()
    return answer


def _steps(engine, inputs, seconds):
    """Runs in the engine's process. The first step loads the model, and each further one times a round."""
    inputs = copy.deepcopy(inputs)  # ordinary arrays, where unpickled ones may be aligned worse
    run = engine(inputs[0])
    outputs = run(inputs[0])
    outputs = copy.deepcopy(list(outputs.values()) if isinstance(outputs, Mapping) else outputs)
    for each in inputs[1:]:  # a new size may build kernels
        run(each)
    yield {"outputs": outputs}
    ring = itertools.cycle(inputs)
    while True:
        yield {"ms": _round_ms(run, ring, len(inputs), seconds), "peak_mib": _peak_mib()}


def _round_ms(run, ring, count, seconds):
    """The median over whole passes through the ring, of a pass's mean. Inputs may differ in what they cost."""
    warm_at = time.perf_counter() + WARM_UP_SHARE * seconds
    while time.perf_counter() < warm_at:
        run(next(ring))
    marks = [time.perf_counter()]
    while len(marks) < 2 or marks[-1] - marks[0] < seconds:
        for each in itertools.islice(ring, count):
            run(each)
        marks.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(marks))) / count


def _peak_mib():
    """Of this process or its largest child. For this one, the figure of `getrusage` would start at its parent's."""
    own = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def netconv_engine(path, first, **options):
    """`options` are those of a `Session`, such as `device`."""
    import netconv

    return netconv.Session(path, **options).run


def onnxruntime_options(threads=None):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 4
    return options


def onnxruntime_session(path, threads=None):
    import onnxruntime

    return onnxruntime.InferenceSession(path, onnxruntime_options(threads), ["CPUExecutionProvider"])


def onnxruntime_engine(path, first, threads=None):
    """On all cores, unless `threads` says otherwise."""
    session = onnxruntime_session(path, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: session.run(names, inputs)


def openvino_engine(path, first, static=True):
    """In float32. Unless sizes vary, it is compiled for those of the first input, which is fastest."""
    import onnx

    from netconv.peers.openvino import openvino_runner

    return openvino_runner(onnx.load(path), {name: array.shape for name, array in first.items()} if static else {})
