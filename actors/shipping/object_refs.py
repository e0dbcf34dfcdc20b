"""Ray's `ObjectRef`s inside functions, sources and elements.

An ordinary pickle of a reference omits its owner, and `ray.get` then waits for ever. Ray's own pickle
works, but keeps the object for as long as the pickling process lives. So Ray pickles each reference that a
pipeline is built with once, and elements that hold such a reference use the same pickle.
"""

from typing import Any

import ray

from raydata_stats.engine.data.blocks.sealed import REDUCERS

_pickles: dict[bytes, bytes] = {}  # by the object's id


def reduce_in_plan(reference: Any) -> tuple[Any, ...]:
    return _opened, (ray.cloudpickle.dumps(reference),)


def _opened(pickled: bytes) -> Any:
    reference = ray.cloudpickle.loads(pickled)
    _pickles[reference.binary()] = pickled
    return reference


def _reduce_in_element(reference: Any) -> tuple[Any, ...]:
    if (pickled := _pickles.get(reference.binary())) is None:
        raise TypeError(
            "it holds an ObjectRef that was made inside the pipeline, whose object Ray could never free. "
            "Call ray.get in the function that makes it, or set options.placement = 'local'"
        )
    return _opened, (pickled,)


REDUCERS[ray.ObjectRef] = _reduce_in_element
