import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def environment(ray_running):
    import ray

    settings = {
        "KERAS_BACKEND": "jax",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return os.environ | settings | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


@pytest.fixture(scope="session")
def on_ranks(environment, tmp_path_factory):
    """Runs a script of this folder on so many ranks, and returns what each saved."""

    def on_ranks(ranks, script, *arguments, folder=None):
        folder = folder or tmp_path_factory.mktemp("ranks")
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
        processes = []
        for rank in range(ranks):
            own = group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
            own = {name: str(value) for name, value in own.items()} | {"TORCHELASTIC_RUN_ID": "test"}
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, Path(__file__).with_name(script), *arguments]
                variables = environment | (own if ranks > 1 else {})
                processes.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log))
        try:
            for rank, process in enumerate(processes):
                assert process.wait(400) == 0, (folder / f"{rank}.log").read_text()[-5000:]
        finally:
            for process in processes:
                process.kill()
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    return on_ranks
