"""The C library as an engine for `measure`. Its times include a call through ctypes."""

import ctypes

from tests.support.c_runner import CError, CSession, Tensor, library


def c_engine(plan, first):
    """The inputs must stay alive. The outputs are left in the library, as a C program would read them there."""
    session, netconv_run = CSession(plan), library().netconv_run
    outputs, message = (Tensor * library().netconv_output_count(session.handle))(), ctypes.create_string_buffer(1024)
    tensors = {}

    def run(inputs):
        if (given := tensors.get(id(inputs))) is None:
            given = tensors[id(inputs)] = (Tensor * len(inputs))(*map(Tensor.of, inputs, inputs.values()))
        if status := netconv_run(session.handle, given, len(inputs), outputs, message):
            raise CError(status, message.value.decode())

    return run
