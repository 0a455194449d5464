"""A decoder in ONNX Runtime with a session's methods. Its caches are arrays, which NumPy reorders."""

import numpy as np
import onnxruntime


class ReferenceDecoder:
    def __init__(self, path, batch=1, options=None):
        self._batch = batch
        self._session = onnxruntime.InferenceSession(path, options)
        self._names = [output.name.replace("present", "past_key_values") for output in self._session.get_outputs()]
        self.reset()

    def reset(self):
        caches = [each for each in self._session.get_inputs() if each.name in self._names]
        self._caches = {x.name: np.zeros((self._batch, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}

    def run(self, feeds):
        outputs = dict(zip(self._names, self._session.run(None, self._caches | feeds), strict=True))
        # A merged decoder gives an empty cache for one that has not changed.
        self._caches = {name: new if (new := outputs.pop(name)).size else old for name, old in self._caches.items()}
        return outputs

    def reorder_state(self, indices):
        self._caches = {name: cache[indices] for name, cache in self._caches.items()}
