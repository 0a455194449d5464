"""The runtime's session, for a model in any form."""

from netconv.ir.graph import Model
from netconv.runtime import session
from netconv.workflows.conversion.workflow import ModelLike, opened


class Session(session.Session):
    __doc__ = session.Session.__doc__

    @staticmethod
    def _opened(model: ModelLike) -> Model:
        return opened(model)
