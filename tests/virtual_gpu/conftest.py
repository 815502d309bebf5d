import pytest

from fixtures.virtual_card import Cards


@pytest.fixture(scope="session")
def cards(compiler, tmp_path_factory):
    return Cards(tmp_path_factory.mktemp("cards"))
