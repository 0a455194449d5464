"""The runtime's session, for a model in any form."""

from netconv.conversion.workflow import ModelLike, opened
from netconv.model.graph import Model
from netconv.runtime import session


class Session(session.Session):
    __doc__ = session.Session.__doc__

    @staticmethod
    def _opened(model: ModelLike) -> Model:
        return opened(model)
