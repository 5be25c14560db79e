"""Fixtures for the fake Xen pool."""

import pytest

from tests.support.xen import XenPool


@pytest.fixture
def xen():
    with XenPool() as pool:
        yield pool
