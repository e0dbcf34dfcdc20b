"""Settings for a whole pipeline."""

import copy
import difflib
from typing import Any, Self

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.limits import checked_name

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2


class _Group:
    """Class attributes are the defaults. An instance holds only what was set, so that groups can merge."""

    def __setattr__(self, name: str, value: Any) -> None:
        known = type(self).__annotations__
        if name not in known:
            public = [option for option in known if not option.startswith("_")]
            close = difflib.get_close_matches(name, public, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(public)}"
            raise AttributeError(f"{type(self).__name__} has no option {name!r}; {hint}")
        if known[name] is str:
            checked_name(name, value)
        elif not isinstance(value, known[name]):
            raise TypeError(f"the option {name} cannot be {value!r}")
        self._check(name, value)
        super().__setattr__(name, value)

    def _check(self, name: str, value: Any) -> None:
        """Refuses a value of the right type that the option cannot take."""

    def _merged(self, later: Self) -> Self:
        merged = copy.copy(self)
        for name, value in vars(later).items():
            earlier = getattr(self, name)
            if name == "aggregator" and None not in (earlier, value) and earlier != value:
                raise InvalidArgumentError(f"the options name two aggregators: {earlier!r} and {value!r}")
            vars(merged)[name] = earlier._merged(value) if isinstance(value, _Group) else value
        return merged

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class StatsOptions(_Group):
    aggregator: object = None
    prefix: str = ""
    counter_prefix: str = ""
    delimiter: str = "_"
    latency_all_edges: bool = False

    def _check(self, name: str, value: Any) -> None:
        if name == "aggregator" and value is not None and not hasattr(value, "_client"):
            raise TypeError(f"aggregator must be a StatsAggregator, not {value!r}")


class OptimizationOptions(_Group):
    apply_default_optimizations: bool = True


class Options(_Group):
    """Set attributes, then pass to `Dataset.with_options`. They cover the whole pipeline."""

    placement: str = "actors"
    deterministic: bool | None = None  # for code from tf.data; order is always kept
    startup_timeout: float | int = 60.0
    hide_gpus: bool = True  # from the actors that ask for none
    timeout: float | int | None = None
    reorder_buffer_bytes: int | float | None = None  # for each parallel stage; None is a share of the memory
    trust_checkpoints: bool = False  # whether loading one may run code
    experimental_latency_all_edges: bool = False
    experimental_stats: StatsOptions
    experimental_optimization: OptimizationOptions
    _chunk_elements: int = 0  # a smaller bound on chunks than the engine's own, for tests

    def __init__(self) -> None:
        self.experimental_stats = StatsOptions()
        self.experimental_optimization = OptimizationOptions()

    def _check(self, name: str, value: Any) -> None:
        if name == "placement" and value not in ("actors", "fused", "local"):
            raise InvalidArgumentError(f'placement is "actors", "fused" or "local", not {value!r}')
        if name == "reorder_buffer_bytes" and value is not None and not 0 <= value < float("inf"):
            raise InvalidArgumentError(f"{name} must be a number of bytes, not {value!r}")
        if name in ("startup_timeout", "timeout") and value is not None and not value > 0:
            raise InvalidArgumentError(f"{name} must be above 0 seconds, not {value!r}")
