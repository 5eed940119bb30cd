import pytest

from smalti.autotuner.search import Search


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "cache"))


class Clock(list):
    """The configs that were timed. `cost` gives each one's milliseconds; by default larger chunks are faster."""

    @staticmethod
    def cost(config):
        return 100 / config.get("chunk", 1)


@pytest.fixture
def clock(monkeypatch):
    timed = Clock()

    def pretend(search, candidate, give_up_above):
        timed.append(candidate.config)
        candidate.latency = timed.cost(candidate.config)

    monkeypatch.setattr(Search, "_time", pretend)
    return timed
