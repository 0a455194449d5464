"""Holds notices back while work is repeated, or while another library would log its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_notices(level: int = logging.WARNING) -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(max(level, earlier))
    try:
        yield
    finally:
        logging.disable(earlier)
