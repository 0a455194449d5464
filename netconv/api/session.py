"""`netconv.Session`: the runtime's session, which here also takes a path or a ModelProto."""

from collections.abc import Callable

from netconv.ir.graph import Model
from netconv.runtime import session
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.conversion.workflow import ModelLike, opened


class Session(session.Session):
    __doc__ = session.Session.__doc__

    @staticmethod
    def _opened(model: ModelLike) -> Model:
        return opened(model)


def session_opener(options: RuntimeOptions) -> Callable[[Model], Session]:
    """Returns a function that opens a session with these options, for a workflow that runs several models."""
    return lambda model: Session(model, **vars(options))
