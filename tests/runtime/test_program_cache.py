"""The bound on the folder of built programs."""

import os

from netconv.runtime.device import programs


def test_the_programs_that_were_used_longest_ago_are_removed(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    first, second, third = (f"kernel void one(global int* y) {{ *y = {number}; }}" for number in (1, 2, 3))

    def new_cache():
        return programs.ProgramCache(device.context, device.handle, device.identity)

    for age, source in enumerate((first, second)):
        new_cache().get(source)
        os.utime(path := new_cache()._path(source), (age, age))
    monkeypatch.setattr(programs, "_MOST_BYTES_ON_DISK", 2.5 * path.stat().st_size)
    for source in (first, third):
        new_cache().get(source)
    assert [new_cache().is_stored(source) for source in (first, second, third)] == [True, False, True]
