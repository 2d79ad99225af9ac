import pytest

from mmaptool import plan


@pytest.fixture
def plan_for(tmp_path, monkeypatch):
    """Plan a small job for a file named `job` with this text."""
    monkeypatch.chdir(tmp_path)

    def planned(text, name="job", **keywords):
        (tmp_path / "job").write_bytes(text.encode() if isinstance(text, str) else text)
        return plan(**{"shape": "1000,1000", "dtype": "uint8", "target": name, **keywords})

    return planned
