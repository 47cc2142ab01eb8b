import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A developer's own configuration must not reach the servers under test.
for variable in [name for name in os.environ if name.startswith("WARMTURN_")]:
    del os.environ[variable]

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import warmturn  # noqa: E402
from tests.support.models import REAL_MODEL, write_tiny_model  # noqa: E402
from tests.support.server import Server  # noqa: E402
from warmturn_server.compiler import hub  # noqa: E402

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", seeded, max_examples=60)
settings.register_profile("full", seeded, max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def real_model():
    return hub.locate(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def shared_server(tiny_model, data_dir):
    with Server(tiny_model, data_dir, "--precision", "fp32") as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(shared_server):
    with warmturn.Client(shared_server.address, timeout=60) as client:
        yield client
        for session in list(client.list_sessions()):
            client.session(session.id).delete()


@pytest.fixture
def serve(tiny_model, data_dir):
    """Starts a server of the test's own, on the tiny model unless told otherwise."""
    servers = []

    def start(*options, model=tiny_model, env=None):
        servers.append(Server(model, data_dir, *options, env=env))
        return servers[-1].wait_until_listening()

    yield start
    for server in servers:
        server.stop()
