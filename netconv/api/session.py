"""`netconv.Session`: the runtime's session, which here also takes a path or a ModelProto."""

from collections.abc import Callable

from netconv.api.open_models import compiler_of
from netconv.ir.graph import Model
from netconv.runtime import session
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.conversion.workflow import ModelLike


class Session(session.Session):
    __doc__ = session.Session.__doc__

    @staticmethod
    def _compiler_for(model: ModelLike) -> Compiler:
        return compiler_of(model)


def session_opener(options: RuntimeOptions) -> Callable[[Model], Session]:
    """Returns a function that opens a session with these options, for a workflow that runs several models."""
    return lambda model: Session(model, **vars(options))
