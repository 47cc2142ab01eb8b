import grpc
import pytest

from warmturn.v1.session_service_pb2_grpc import SessionServiceStub


@pytest.fixture
def channel(shared_server, client):
    with grpc.insecure_channel(shared_server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return SessionServiceStub(channel)
