"""Forks as a user's program would, and prints what each step gives. Arguments: a model, a device, and the steps."""

import faulthandler
import gc
import os
import sys

import numpy as np

from netconv import NetconvError, Session, convert

path, device, *steps = sys.argv[1:]
model, session = convert(path), None
for step in steps:
    try:
        if step == "fork":
            if child := os.fork():
                print("child exits", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
                print("parent", session.run({"x": np.float32([5])})["y"] if session else "idle", flush=True)
                break
            faulthandler.dump_traceback_later(60, exit=True)
        elif step == "open":
            session = Session(model, device=int(device))
        elif step == "drop":
            session = None
            gc.collect()
        else:
            print("run", session.run({"x": np.float32([2])})["y"], flush=True)
    except NetconvError as error:
        print(step, error, flush=True)
