"""What a state costs: a step that appends to a large cache, and the memory of a further session."""

import statistics
import subprocess
import sys
import time

import numpy as np

import netconv
from netconv.cli.output import print_markdown
from tests.support.graphs import make_model
from tests.support.optimum_models import exported

ROUNDS, STEPS = 7, 50
HEADS, PAST, WIDTH = 12, 15_625, 64  # 48 MB of float32
# A whole process, which prints its resident MiB after the first session and after each further one.
SESSIONS = """import resource, sys, numpy as np, netconv
def decode(session):
    ids, length = np.arange(8)[None], 8
    for _ in range(17):
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}
        logits = session.run(feeds | {"position_ids": np.arange(length - ids.size, length)[None]})["logits"]
        ids, length = logits[:, -1:].argmax(-1), length + 1
    return session
source, sessions = netconv.convert(sys.argv[1]) if sys.argv[2] == "Model" else sys.argv[1], []
for _ in range(5):
    sessions.append(decode(netconv.Session(source, state="auto")))
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 2**20)
"""


def appending():
    def session_with(layer):
        signature = f"(float[1,{HEADS},1,{WIDTH}] x, float[1,{HEADS},P,{WIDTH}] past) => (y, present)"
        model = make_model(signature, f"present = Concat<axis=2>(past, x)  y = {layer}(x)")
        session = netconv.Session(model, state={"past": "present"})
        session.run(feeds | {"past": np.ones((1, HEADS, PAST, WIDTH), np.float32)})
        return session

    def step_ms(session):
        started = time.perf_counter()
        for _ in range(STEPS):
            session.run(feeds)
        return 1e3 * (time.perf_counter() - started) / STEPS

    feeds = {"x": np.ones((1, HEADS, 1, WIDTH), np.float32)}
    sessions = session_with("Neg"), session_with("NonZero")
    rounds = [[step_ms(session) for session in sessions] for _ in range(ROUNDS)]
    without, with_it = map(statistics.median, zip(*rounds, strict=True))
    row = [f"{without:.3f}", f"{with_it:.3f}", f"{with_it / without:.1f}"]
    print_markdown(["one segment, ms>", "with a NonZero, ms>", "ratio>"], [row])


def further_sessions():
    rows = []
    for given in ("Model", "path"):
        command = [sys.executable, "-c", SESSIONS, exported("distilgpt2") / "model.onnx", given]
        first, *_, last = map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split())
        rows.append([f"distilgpt2, from its {given}", f"{first:.0f}", f"{(last - first) / 4:.1f}"])
    print_markdown(["model", "with one session, MiB>", "each further one, MiB>"], rows)
