import warnings

import pytest

import smalti


@pytest.fixture(autouse=True)
def never_interpreted():
    """Falling back to the interpreter would pass most of these tests without running any C."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", smalti.PerformanceWarning)
        yield
