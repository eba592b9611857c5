"""Each test in this folder runs on every back end that this machine has."""

import pytest

from ptfile.kernels import backend


@pytest.fixture(params=backend.CHOICES, autouse=True)
def kernels(request, monkeypatch):
    monkeypatch.setenv(backend.VARIABLE, request.param)
    backend.chosen.cache_clear()
    yield request.param
    backend.chosen.cache_clear()
