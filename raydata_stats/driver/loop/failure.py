"""What happens when the measuring itself fails: measuring ends, with one warning, and the script goes on."""

import logging
import warnings
from collections.abc import Iterable
from typing import Protocol

from raydata_stats.engine.interrupts import raised_by_handler


class Measured(Protocol):
    is_broken: bool


def give_up(error: Exception, measured: Iterable[Measured | None]) -> None:
    """Marks all of `measured` as broken. An error that a signal handler raised is the script's own."""
    if raised_by_handler(error):
        raise error
    known = [each for each in measured if each is not None]
    is_news = not any(each.is_broken for each in known)
    for each in known:
        each.is_broken = True
    if is_news:
        message = f"raydata_stats has stopped measuring a loader, after an error of its own: {error!r}"
        try:
            warnings.warn_explicit(message, RuntimeWarning, "raydata_stats", 0)  # no line is to blame
        except RuntimeWarning:  # the script turns warnings into errors
            logging.getLogger("raydata_stats").warning(message)
