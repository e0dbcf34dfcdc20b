"""The aggregator actor."""

import json
import warnings
from typing import Any

import ray

from raydata_stats.actors.cluster import ray_internals
from raydata_stats.actors.cluster.variables import Variables
from raydata_stats.service.server import Server

NAMESPACE = "raydata_stats"
_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "resources": {"node:__internal_head__": 0.0001},  # scaling down never takes the head node
    "scheduling_strategy": "DEFAULT",  # outside any placement group of its creator
    "max_restarts": -1,
    "max_task_retries": -1,  # every call can be repeated
    "concurrency_groups": {"storage": 1},
    "enable_task_events": False,  # or Ray would keep a record of every report
}


@ray.remote(**_OPTIONS)
class Aggregator:
    """Answers `call` and `storage_call`. The first argument and result of both are the protocol version.

    Every process that looks the actor up unpickles this class, under any version of the package. So the
    methods use no global from the package, which would be pickled as a name that other versions may lack.
    """

    def __init__(self, *arguments: Any) -> None:
        from raydata_stats.actors.aggregator import actor as aggregator

        self._server = aggregator.AggregatorServer(*arguments)

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        return self._server.call(*arguments)

    @ray.method(concurrency_group="storage")
    def storage_call(self, *arguments: Any) -> tuple[Any, ...]:
        """`call`, on a thread of its own so that slow storage holds up no report."""
        return self._server.call(*arguments)

    def __ray_shutdown__(self) -> None:
        self._server.shut_down()


class AggregatorServer(Server):
    """What runs in the actor."""

    _where = ", on the head node,"

    def __init__(self, path: str | None, variables: Variables) -> None:
        variables.adopt()
        context = ray.get_runtime_context()
        self._key = f"events/{context.get_actor_id()}"
        super().__init__(path)
        with warnings.catch_warnings(action="ignore"):  # Ray's property warns of its own deprecated call
            restarted = context.was_current_actor_reconstructed
        if restarted:
            self._recover()
        self.keep_writing()

    def _recover(self) -> None:
        """Goes on after a restart even if the state cannot be read, since iterators are reporting."""
        since = " since its last save" if self._state_file else ""
        self._state.note_gap(f"The aggregator was restarted; runs that had ended{since} are missing, if any.")
        if self._load_error:
            self._failures["load"] = f"The aggregator no longer saves its state: {self._load_error}"
            self._load_error = None
        if saved := ray_internals.stored_value(self._key, NAMESPACE):
            self._attempt("write event files", lambda: self._open_events(**json.loads(saved)))

    def _remember_events(self, logdir: str, user_steps: bool) -> None:
        arguments = {"logdir": logdir, "user_steps": user_steps}
        ray_internals.store_value(self._key, json.dumps(arguments), NAMESPACE)

    def _do_delete(self) -> None:
        ray_internals.delete_value(self._key, NAMESPACE)
        super()._do_delete()
