"""`netconv.Session`: the runtime's session, which here also takes a path or a ModelProto."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netconv.runtime import session
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.files import is_plan
from netconv.runtime.plan_engine import PlanEngine, open_plan

if TYPE_CHECKING:
    from netconv.ir.graph import Model
    from netconv.runtime.engine import Engine


class Session(session.Session):
    __doc__ = session.Session.__doc__

    @staticmethod
    def _open_engine(model: Any, options: RuntimeOptions) -> "Engine | PlanEngine":
        if is_plan(model):
            return open_plan(Path(model), options)
        # These take longer to load than a plan takes to start.
        from netconv.api.open_models import compiler_of
        from netconv.runtime.engine import open_engine

        return open_engine(compiler_of(model), options)


def session_opener(options: RuntimeOptions) -> "Callable[[Model], Session]":
    """Returns a function that opens a session with these options, for a workflow that runs several models."""
    return lambda model: Session(model, **vars(options))


def plan_opener(path: Path, options: RuntimeOptions) -> "Callable[[Model], Session]":
    """Opens the plan, and returns a function that gives its session in the place of a model's."""
    opened = Session(path, **vars(options))
    return lambda model: opened
