"""Opening the state of a `scan` from a checkpoint that nobody vouches for, without running its code."""

import base64
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.scan import PICKLE, encoded_state

_HARMLESS = {
    "builtins": {"bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int", "list"}
    | {"range", "set", "slice", "str", "tuple"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "random": {"Random"},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_tensor_v2"},
}


def vetted(part: Any) -> Any:
    """A part of a checkpoint, with each pickle replaced by a fresh pickle of the same plain data."""
    if isinstance(part, Mapping):
        return {key: _repickled(value) if key == PICKLE else vetted(value) for key, value in part.items()}
    return list(map(vetted, part)) if isinstance(part, list | tuple) else part


def _repickled(text: str) -> str:
    try:
        return encoded_state(_Unpickler(io.BytesIO(base64.b64decode(text))).load())
    except Exception as error:
        raise InvalidArgumentError(
            f"the state of a scan in this checkpoint is more than plain data ({error}), and loading it "
            "could run code. If you trust the checkpoint, use load_state_dict(state, trusted=True), or "
            "under a trainer set options.trust_checkpoints"
        ) from None


# NumPy trusts the state of a dtype or an array, and would take given bytes for addresses. So stand-ins are
# unpickled, which make the real objects by public calls, and are pickled as the real objects.


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSUO":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def __reduce__(self) -> Any:
        return self.dtype.__reduce__()


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, given, is_fortran, data = state
        if given.dtype.hasobject:
            self.array = np.fromiter(data, object).reshape(shape)
        else:
            self.array = (
                np.frombuffer(data, given.dtype).reshape(shape, order="F" if is_fortran else "C").copy("K")
            )

    def __reduce__(self) -> Any:
        return self.array.__reduce__()


def _tensor_method(name: str, *arguments: Any) -> Callable[[Any], Any]:
    import torch

    if name not in ("view", "requires_grad_"):
        raise pickle.UnpicklingError(f"it calls {name}")
    return lambda tensor: getattr(torch.Tensor, name)(tensor, *arguments)


def _torch_function(_: None, name: str) -> Callable[[_Array], Any]:
    import torch

    if name != "from_numpy":
        raise pickle.UnpicklingError(f"it calls {name}")
    return lambda given: torch.from_numpy(given.array)


def _storage(content: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(content), weights_only=True)


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "scalar"): lambda given, data: np.frombuffer(data, given.dtype)[0],
    ("operator", "methodcaller"): _tensor_method,
    ("builtins", "getattr"): _torch_function,
    ("torch._C", "_VariableFunctionsClass"): None,
    ("torch.storage", "_load_from_bytes"): _storage,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _STAND_INS:
            return _STAND_INS[module, name]
        if name in _HARMLESS.get(module, ()):
            return super().find_class(module, name)
        if module == "torch":
            import torch

            if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
        named = "an instance of a class" if name == "known_class" else f"{module}.{name}"
        raise pickle.UnpicklingError(f"it holds {named}")
