import grpc
import pytest

import warmturn


def refused_field(call, *arguments, **keywords):
    with pytest.raises(warmturn.InvalidFieldError) as raised, warmturn._responses.translating_errors():
        call(*arguments, **keywords)
    assert raised.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert str(raised.value).startswith(raised.value.metadata["field"])
    return raised.value.metadata["field"]


def refuses(call, error):
    try:
        call()
    except error:
        return True
    return False
