from itertools import count

import pytest


@pytest.fixture
def saved(tmp_path):
    """Writes bytes or text under a name, and returns the path."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def prepare_clicks(prectr, tmp_path):
    """Prepares with the label `click`, and returns the folder and what was printed."""
    numbers = count()

    def run(*arguments):
        out = tmp_path / f"out{next(numbers)}"
        return out, prectr("prepare", "--label", "click", "--out", out, *arguments).err

    return run


@pytest.fixture
def refuse_clicks(refused, tmp_path):
    return lambda *words: refused("prepare", "--label", "click", "--out", tmp_path / "no", *words)
