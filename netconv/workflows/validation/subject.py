"""The side that is checked: a model on netconv's runtime or, in its place, on ONNX Runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.formats.onnx.message import to_onnx
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.onnx_runtime import as_array
from netconv.runtime.inspection.inspector import inspecting, inspecting_plan
from netconv.runtime.session import Session
from netconv.workflows.conversion.original import source_for
from netconv.workflows.validation.metrics import compare
from netconv.workflows.validation.references import onnx_reference
from netconv.workflows.validation.results import Ran
from netconv.workflows.validation.tolerances import output_tolerances

OPTIMIZED_GRAPH = "the optimized graph"


@dataclass(frozen=True)
class Export:
    """A backend that needs no device: ONNX Runtime runs the model's ONNX file or, without one, its graph."""

    path: Path | None
    reason: str


@dataclass(frozen=True)
class PlanBackend:
    """A compiled plan gives the outputs. Its layers cannot be read back, so a session of its model stands in there."""

    plan: Session
    open_session: Callable[[Model], Session]

    def __call__(self, model: Model) -> Session:
        return open_unmerged(self.open_session, model)


# What runs the model: a function that opens a session on netconv's runtime, or ONNX Runtime.
Backend = Callable[[Model], Session] | Export


def open_unmerged(open_session: Callable[[Model], Session], model: Model) -> Session:
    """Opens a session with separate launches, whose programs the trials of one model share."""
    session = open_session(model)
    with inspecting(session) as inspector:
        inspector.stop_merging()
    return session


class Subject:
    """A model, ready to run on any number of inputs. Each run is as if it were the first."""

    def __init__(self, model: Model, backend: Backend, tolerance: float | None, label: str) -> None:
        self.model = model
        self.backend = backend
        self._label = label
        self.session: Session | None = None
        self.plan = backend.plan if isinstance(backend, PlanBackend) else None
        self.has_own_layers = True  # whether the session's layers explain the last outputs
        self.names = [tensor.name for tensor in model.graph.outputs]
        precision = "fp32"
        if isinstance(backend, Export):
            proto = source_for(backend.path, self.names) if backend.path else to_onnx(model)
            self._export = onnx_reference(proto, backend.path or Path())
        else:
            self.session = backend(model)
            with inspecting(self.session) as opened:
                precision = opened.precision
        self.tolerances = output_tolerances(model, precision, tolerance)
        self.tolerance = max(self.tolerances.values())  # for layers and scores, which belong to no one output

    def outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self.session is None:
            return dict(zip(self.names, self._export.run(inputs), strict=True))
        session = self.plan or self.session
        session.reset()
        outputs = all_outputs(session, inputs)
        if self.plan and list(outputs) != self.names:
            raise NetconvError(f"{self._label} has other outputs than its source. Give the right one with --onnx.")
        return outputs

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Gives the outputs. For a plan, it also runs the session whose layers stand in for the plan's."""
        outputs = self.outputs(inputs)
        if self.plan and self.session:
            self.session.reset()
            twins = all_outputs(self.session, inputs)
            self.has_own_layers = all(compare(n, outputs[n], twins[n], self.tolerances[n]).passed for n in self.names)
        return outputs

    def ran(self) -> Ran:
        if isinstance(self.backend, Export):
            label = str(self.backend.path or OPTIMIZED_GRAPH)
            return Ran(self._export.provenance.engine, label, reason=self.backend.reason)
        assert self.session is not None
        return ran_in(self.plan or self.session, self._label)


def ran_in(session: Session, label: str) -> Ran:
    with inspecting_plan(session) as inspector:
        return Ran("netconv", label, str(inspector.device), inspector.precision, session.widened)


def all_outputs(session: Session, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs the session, and returns all of the model's outputs, including those that became its state."""
    outputs = session.run(inputs)
    state = session.state()
    with inspecting_plan(session) as inspector:
        outputs |= {output: state[name] for name, output in inspector.pairs.items()}
        return {name: as_array(outputs[name]) for name in inspector.output_names}
