import pytest

from tests import music


@pytest.fixture(scope="session")
def melody():
    return music.melody
