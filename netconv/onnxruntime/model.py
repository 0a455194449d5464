"""One session's model on netconv: its files, its interface and its engines."""

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import xxhash

from netconv.base.errors import suggestion
from netconv.onnxruntime.errors import InvalidArgument
from netconv.onnxruntime.files import ModelFiles
from netconv.onnxruntime.interface import Interface
from netconv.onnxruntime.providers import ProviderOptions
from netconv.onnxruntime.session_options import ModelEdits, data_folder, model_edits
from netconv.onnxruntime.values import DeviceValue, host_array
from netconv.runtime.cached_engine import CachedEngine
from netconv.runtime.device.devices import Device
from netconv.runtime.device.threads import device_with_threads
from netconv.runtime.execution.values import Value
from netconv.runtime.plan.cache import entry_name, most_bytes, read_record, write_record

if TYPE_CHECKING:
    from netconv.ir.graph import Model

_MOST_ENGINES = 4
_SMALL_MODEL_BYTES = 4 << 20


class OpenModel:
    """Threads take turns to run it, since one run keeps the device busy."""

    def __init__(self, source: str | bytes, session_options: Any, options: ProviderOptions) -> None:
        self._options, self._edits = options.for_runtime(), model_edits(session_options)
        self.files = ModelFiles(source, data_folder(session_options))
        self._caches = options.cache and most_bytes() > 0
        self.interface = self._interface()
        self.files.add_external(self.interface.external_files)
        self._caches = self._caches and self.files.hold_copies()
        self._device = self._find_device(options, session_options.intra_op_num_threads)
        self._lock = threading.Lock()
        self._engines: dict[tuple[str, ...], CachedEngine] = {}  # by `Interface.redefined`
        self._last_engine = self._engine(())

    def _find_device(self, options: ProviderOptions, session_threads: int) -> Device:
        if options.threads is not None:
            return device_with_threads(options.device, options.threads, may_set_limit=True)
        # Libraries give a small model one thread because more would gain nothing, and not to limit the process.
        is_hint = session_threads == 1 and self.files.total_bytes < _SMALL_MODEL_BYTES
        return device_with_threads(options.device, session_threads, may_set_limit=not is_hint)

    def _entry_name(self, *facts: object) -> str:
        weights = {
            name: (a.dtype, a.shape, xxhash.xxh3_128_digest(a.tobytes())) for name, a in self._edits.weights.items()
        }
        return entry_name(self.files.digests, weights, self._edits._replace(weights={}), *facts)

    def _interface(self) -> Interface:
        name = self._entry_name("interface")
        if self._caches and (cached := read_record(name, Interface)):
            return cached
        from netconv.onnxruntime.reading import read_interface

        interface = self.files.read(partial(read_interface, edits=self._edits))
        # Another package's pass can change while its version stays the same.
        self._caches = self._caches and not entry_points(group="netconv.passes")
        if self._caches:
            write_record(name, interface)
        return interface

    def _engine(self, redefined: tuple[str, ...]) -> CachedEngine:
        if redefined not in self._engines:
            digest = self._entry_name(redefined) if self._caches else None
            engine = CachedEngine(partial(_converted, self.files, self._edits, redefined), self._options, digest)
            self._engines = dict([*self._engines.items(), (redefined, engine)][-_MOST_ENGINES:])
        return self._engines[redefined]

    def run(self, names: Sequence[str], feed: Mapping[str, Any], device_types: Mapping[str, str]) -> list[Any]:
        """The outputs that `device_types` names stay on the device."""
        device, interface = self._device, self.interface
        device.refuse_if_forked()  # first, as a child may have inherited the lock while it was held
        if not device_types and (outputs := self._repeated(names, feed)) is not None:
            return [outputs[name] for name in names]
        given = {
            name: each.on(device) if isinstance(each, DeviceValue) else host_array(each) for name, each in feed.items()
        }
        inputs = interface.checked(given)
        for name in names:
            if name not in interface.output_names:
                raise InvalidArgument(f"Invalid output name: {name}.{suggestion(str(name), interface.output_names)}")
        with self._lock:
            engine = self._last_engine = self._engine(interface.redefined(inputs))
            if device_types or (outputs := engine.repeat(inputs)) is None:
                outputs = engine.run(inputs, device_types.keys())
        for name, device_type in device_types.items():
            if isinstance(outputs[name], Value):  # a sequence stays on the host
                outputs[name] = DeviceValue(outputs[name], device, device_type)
        return [outputs[name] for name in names]

    def _repeated(self, names: Sequence[str], feed: Mapping[str, Any]) -> dict[str, Any] | None:
        if type(feed) is not dict or not self.interface.output_names.keys() >= set(names):
            return None
        with self._lock:
            return self._last_engine.repeat(feed)


def _converted(files: ModelFiles, edits: ModelEdits, redefined: Collection[str]) -> "Model":
    from netconv.onnxruntime.reading import read_model

    return files.read(partial(read_model, edits=edits, redefined=redefined))
