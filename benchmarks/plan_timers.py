"""What benchmarks/plans.py runs in processes of their own. It imports little, so that those start quickly."""

import statistics
import time

import numpy as np

import netconv

SIZES = [(64, 96), (960, 960), (64, 64), (320, 480), (128, 64), (736, 416), (96, 160), (512, 512), (928, 64)]


def python_run(model, shape):
    session, x = netconv.Session(model), np.random.default_rng(0).standard_normal(shape, np.float32)
    times = []
    for _ in range(33):
        started = time.perf_counter()
        session.run(x)
        times.append(1e3 * (time.perf_counter() - started))
    print(statistics.median(times[3:]))


def python_sizes(plan):
    session = netconv.Session(plan)
    session.run(np.zeros((1, 3, 640, 640), np.float32))
    for size in SIZES:
        x, times = np.ones((1, 3, *size), np.float32), []
        for _ in range(6):
            started = time.perf_counter()
            session.run(x)
            times.append(time.perf_counter() - started)
        print(times[0] / statistics.median(times[1:]))
