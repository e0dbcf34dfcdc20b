import pytest

from raydata_stats.sources import blocks


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, and returns its path."""

    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(params=[1, 7, blocks.BLOCK_BYTES], ids="blocks_of_{}".format)
def any_block_size(request, monkeypatch):
    """Puts the ends of blocks inside every header, character, line end and quote."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)
