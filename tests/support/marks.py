import pytest


def some_in_full(cases, usual):
    """Returns the cases as parameters, of which all but the `usual` ones run only under --full."""
    return [pytest.param(case, marks=() if case in usual else pytest.mark.full) for case in cases]
