"""An error as an item of a stream, which can cross between processes whatever its class."""

import pickle
import traceback
from typing import Any

from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.pickling import dumps
from raydata_stats.errors import OutOfRangeError


class Failure:
    """An item that stands where an element could not be made."""

    def __init__(self, error: Exception, stage: str) -> None:
        pass_on_interrupt(error)
        if isinstance(error, StopIteration | OutOfRangeError):  # the consumer would take it for the end
            cause, error = error, RuntimeError(f"{stage} raised {error!r}")
            error.__cause__ = cause
        self.error = error
        self.stage = stage
        self.trace = ""

    def __len__(self) -> int:
        return 1

    def exception(self) -> Exception:
        """Gives up the error, with a note that names its stage and where in another process it was raised.

        Once raised it refers to the consumer's frames, and keeping it would keep the iterator alive.
        """
        note = f"Raised in stage {self.stage}" + (f":\n{self.trace}" if self.trace else ".")
        error, self.error = self.error, Exception()
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def __getstate__(self) -> tuple[list[bytes], str, str, str]:
        error = self.error
        forms = []
        for form in (
            error,
            _Rebuilt(type(error), error.args, vars(error)),
            _Rebuilt(type(error), (str(error),), {}),
        ):
            try:
                pickled = dumps(form)
                if form is not error or str(pickle.loads(pickled)) == str(error):
                    forms.append(pickled)
            except Exception:  # the next form asks less of the error
                continue
        trace = self.trace or (
            "".join(traceback.format_exception(error)).rstrip()
            if error.__traceback__ or error.__cause__
            else ""
        )
        return forms, repr(error), self.stage, trace

    def __setstate__(self, state: tuple[list[bytes], str, str, str]) -> None:
        forms, text, self.stage, self.trace = state
        self.error = RuntimeError(text)
        for form in forms:
            try:
                self.error = pickle.loads(form)
                return
            except Exception:  # its class may not exist in this process
                continue


class _Rebuilt:
    """Pickles an exception without calling its constructor, which often takes other arguments than `args`."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self.parts = (kind, args, attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
