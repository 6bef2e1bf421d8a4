import pytest

from tests.unity.game import build


@pytest.fixture
def game(tmp_path):
    return build(tmp_path / "My Game.x86_64")
