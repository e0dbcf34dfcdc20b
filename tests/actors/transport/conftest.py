import pytest
from rpc_servers import ServerProcess


@pytest.fixture
def start_server():
    started = []

    def start(**settings):
        started.append(ServerProcess(**settings))
        return started[-1]

    yield start
    for server in started:
        server.kill()
        server.client.close()


@pytest.fixture
def server(start_server):
    return start_server()
