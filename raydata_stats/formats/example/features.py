"""What to take from an Example: the feature descriptions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError, whole_number
from raydata_stats.tensors import SparseSpec, TensorSpec

_LISTS = {"b": "int64_list", "i": "int64_list", "u": "int64_list", "f": "float_list", "S": "bytes_list"}


class _Typed:
    dtype: Any

    @cached_property
    def list_kind(self) -> str:
        """Which of an Example's three kinds of list holds this feature."""
        return _LISTS[np.dtype(self.dtype).kind]


class _Shaped(_Typed):
    shape: Any
    default_value: Any

    def _check(self, default_is_whole: bool) -> None:
        if not np.iterable(self.shape):
            raise TypeError(f"shape must be a list of sizes, such as [] or [3], not {self.shape!r}")
        object.__setattr__(self, "shape", tuple(whole_number("a size in shape", n, 0) for n in self.shape))
        object.__setattr__(self, "dtype", _checked_dtype(self.dtype))
        if self.default_value is not None:
            default = self._checked_default(tuple(self.shape) if default_is_whole else ())
            object.__setattr__(self, "default_value", default.tolist())

    def _checked_default(self, shape: tuple[int, ...]) -> np.ndarray:
        given = np.array(self.default_value, object if self.dtype is bytes else None)
        if given.size != math.prod(shape):
            raise InvalidArgumentError(f"default_value {self.default_value!r} does not fill shape {shape}")
        if self.dtype is bytes:
            values = np.array([v.encode() if isinstance(v, str) else v for v in given.flat], object)
            fits = all(isinstance(value, bytes) for value in values)
        elif fits := given.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                values = given.astype(self.dtype)
            fits = self.dtype.kind == "f" or np.array_equal(values, given)
        if not fits:
            raise InvalidArgumentError(f"default_value {self.default_value!r} is not of dtype {self.dtype}")
        return values.reshape(shape)


@dataclass(frozen=True)
class FixedLenFeature(_Shaped):
    """A feature with the same number of values in every record. It is required unless it has a default."""

    shape: Any
    dtype: Any
    default_value: Any = None

    def __post_init__(self) -> None:
        self._check(default_is_whole=True)


@dataclass(frozen=True)
class FixedLenSequenceFeature(_Shaped):
    """Any number of steps, each of `shape`. A batch is padded with `default_value`, or else 0 or `b""`."""

    shape: Any
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None

    def __post_init__(self) -> None:
        self._check(default_is_whole=False)


@dataclass(frozen=True)
class VarLenFeature(_Typed):
    """A feature with any number of values. It parses to a `SparseTensor`."""

    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _checked_dtype(self.dtype))


Feature = FixedLenFeature | FixedLenSequenceFeature | VarLenFeature


def checked_features(features: Any) -> dict[str, Feature]:
    """Returns a copy of `features` if it maps names to feature descriptions."""
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict of FixedLenFeature and VarLenFeature, not {features!r}")
    if not features:
        raise InvalidArgumentError("features is empty; name at least one")
    for name, feature in features.items():
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}")
        if not isinstance(feature, Feature):
            raise TypeError(
                f"feature {name!r} must be an rs.FixedLenFeature or rs.VarLenFeature: {feature!r}"
            )
        if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
            raise InvalidArgumentError(
                f"feature {name!r} needs allow_missing=True, as it is no feature list of a SequenceExample"
            )
    return dict(features)


def example_spec(features: Mapping[str, Feature], batched: bool) -> dict[str, TensorSpec]:
    """The spec of one parsed Example, or of a batch of them."""
    batch = (None,) if batched else ()
    return {
        name: TensorSpec((*batch, *feature.shape), feature.dtype)
        if isinstance(feature, FixedLenFeature)
        else TensorSpec((*batch, None, *feature.shape), feature.dtype)
        if isinstance(feature, FixedLenSequenceFeature)
        else SparseSpec((*batch, None), feature.dtype)
        for name, feature in features.items()
    }


def _checked_dtype(dtype: Any) -> Any:
    try:
        kind = "" if dtype is None else np.dtype(dtype).kind
    except TypeError:
        kind = ""
    if kind not in _LISTS:
        raise InvalidArgumentError(f"a feature's dtype is a NumPy integer or float, or bytes, not {dtype!r}")
    return bytes if kind == "S" else np.dtype(dtype)
