"""RapidOCR as it is published, on ONNX Runtime and after `netconv.onnxruntime.install()`."""

import sysconfig
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.engines import measure, speed
from benchmarks.programs import rapidocr_reader, whole_process
from benchmarks.tables import print_speeds, times
from tests.support.libraries import LIBRARIES, command

ENGINES = ("netconv", "onnxruntime")
ROUNDS = 5


def rapidocr():
    with tempfile.TemporaryDirectory() as folder:
        commands = [command("rapidocr", engine, "first", Path(folder)) for engine in ENGINES]
        packages = sysconfig.get_path("purelib", vars={"base": Path(commands[0][0]).parents[1]})
        pictures = sorted(map(str, Path(folder).glob("*.png")))
        warm = measure([partial(rapidocr_reader, packages, engine) for engine in ENGINES], pictures, ROUNDS)
        starts = measure([partial(whole_process, each) for each in commands], [()], seconds=0)
    results = {"a picture, once warm": warm, "a second process, to its first answer": starts}
    rows = [[title, *times(*both), speed(*both)] for title, both in results.items()]
    print_speeds([LIBRARIES["rapidocr"][1].replace("==", " "), "netconv ms>", "onnxruntime ms>"], rows, footer=False)
