import pytest
from distributed.cluster import Cluster


@pytest.fixture(scope="module", params=["aaa", "aab", "abc"], ids=["one host", "two hosts", "three hosts"])
def cluster(request):
    """Three ranks that the tests of a module share, and must leave whole."""
    with Cluster(request.param) as started:
        yield started
