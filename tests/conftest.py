import functools
import os
import tempfile
from contextlib import ExitStack

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
# A developer's own configuration must not reach the servers under test.
for variable in [name for name in os.environ if name.startswith("WARMTURN_")]:
    del os.environ[variable]
if "PYTEST_XDIST_WORKER" in os.environ:  # the runtimes' threads spin, and would starve the other worker
    os.environ |= {"WARMTURN_THREADS": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of servers would compile all its modules
_data_home = tempfile.TemporaryDirectory()
os.environ["XDG_DATA_HOME"] = _data_home.name

import grpc  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import warmturn  # noqa: E402
from tests.fake_cuda.build import stand_in_environment, with_interpreter  # noqa: E402
from tests.support.exports import export  # noqa: E402
from tests.support.models import FAMILIES, REAL_MODEL, write_family, write_tiny_model  # noqa: E402
from tests.support.postgres import Postgres, pgbouncer  # noqa: E402
from tests.support.programs import MISSING_PROGRAM  # noqa: E402
from tests.support.server import HTTP, Server  # noqa: E402
from tests.support.valkey import Valkey  # noqa: E402
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub  # noqa: E402
from warmturn_server.models import hub  # noqa: E402

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", seeded, max_examples=60)
settings.register_profile("full", seeded, max_examples=1000)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run the long tests, and many more random cases.")
    parser.addoption("--require-programs", action="store_true", help="Fail tests whose outside programs are missing.")


def pytest_configure(config):
    settings.load_profile("full" if config.getoption("--full") else "quick")


# Files with a few long tests. If one started last, the other worker would wait for it.
LONGEST = (
    "test_install",
    "test_real_model",
    "test_cuda_interpreter",
    "test_cuda_stand_in",
    "test_real_size",
    "test_warm_equals_cold",
    "test_fuzzing",
    "test_agent_loop",
    "test_tools_that_connect",
    "test_releases",
    "test_hub",
    "test_compile",
    "test_tools",
    "test_remote",
)


# A test that takes one of these, as a fixture or as a parameter's value, needs no `integration` mark of its own.
INTEGRATION = {
    *("real_model", "exports", "stand_in", "valkey_server", "postgres_server"),
    *("s3", "valkey", "postgresql", "pgbouncer"),
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if INTEGRATION & {*item.fixturenames, *(value for value in values if isinstance(value, str))}:
            item.add_marker("integration")
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def _missing_program(report):
    return report.longrepr[2].partition(MISSING_PROGRAM)[2] if isinstance(report.longrepr, tuple) else ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.getoption("--require-programs") and (name := _missing_program(report)):
        report.outcome, report.longrepr = "failed", f"{name} is missing: `make test-integration` installs it"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    if names := list(filter(None, map(_missing_program, terminalreporter.stats.get("skipped", [])))):
        terminalreporter.write_line(
            f"{len(names)} tests were skipped for lack of {', '.join(sorted(set(names)))}. To run them, put the "
            "programs that tests/install-tools lists on the PATH, or install micromamba and run as root."
        )


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def real_model():
    return hub.locate(REAL_MODEL).folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A tiny model of each architecture, by its name."""
    root = tmp_path_factory.mktemp("families")
    return {family: write_family(root / family, family) for family in FAMILIES}


@pytest.fixture(scope="session")
def exports(families, tmp_path_factory):
    """Gives the folder that a real exporter makes of a tiny model."""

    @functools.cache
    def folder(exporter, family="llama", precision="fp32", device="cpu"):
        return export(exporter, families[family], tmp_path_factory.mktemp("exports") / family, precision, device)

    return folder


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The environment in which a process runs the real GPU wheel over the stand-in CUDA runtime."""
    folder = tmp_path_factory.mktemp("cuda")
    return stand_in_environment(folder) | {"TRITON_CACHE_DIR": str(folder / "kernels")}


@pytest.fixture(scope="session")
def interpreter(stand_in):
    """The same, where the stand-in computes: our kernels in Triton's interpreter, and the rest on the CPU."""
    return with_interpreter(stand_in)


@pytest.fixture(scope="session")
def shared_server(tiny_model, data_dir):
    """It shares no prefixes, so that a new session is a cold reference."""
    with Server(tiny_model, data_dir, "--precision", "fp32", "--no-prefix-sharing", *HTTP) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(shared_server):
    with warmturn.Client(shared_server.address, timeout=60) as client:
        yield client
        for session in list(client.list_sessions()):
            client.session(session.id).delete()


@pytest.fixture
def channel(shared_server, client):
    with grpc.insecure_channel(shared_server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return SessionServiceStub(channel)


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


@pytest.fixture
def valkey_server(tmp_path):
    with Valkey(tmp_path / "valkey") as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def new_store(request, tmp_path):
    """Gives the URL of an empty store of a kind."""
    with ExitStack() as stack:

        def url(kind):
            if kind == "sqlite":
                return f"sqlite:{tmp_path}/sessions.db"
            if kind == "valkey":
                return request.getfixturevalue("valkey_server").url
            direct = request.getfixturevalue("postgres_server").new_database()
            return stack.enter_context(pgbouncer(direct)) if kind == "pgbouncer" else direct

        yield url


# The store suite, the kill tests and those of two replicas have PostgreSQL in every run.
@pytest.fixture(params=["sqlite", "valkey", pytest.param("postgresql", marks=pytest.mark.full)])
def store_url(request, new_store):
    return new_store(request.param)
