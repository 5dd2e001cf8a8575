import pytest


@pytest.fixture(autouse=True)
def cache(shm_dir, tmp_path, monkeypatch):
    """Where `stepring runs` keeps what it has read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/stepring"
