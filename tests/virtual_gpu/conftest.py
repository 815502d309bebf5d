import pytest

from fixtures.virtual_card import Cards

_COLLECTIVES = """
    GetVersion GetUniqueId CommInitRank AllReduce AllGather ReduceScatter Broadcast Send Recv
    GroupStart GroupEnd
"""


@pytest.fixture(scope="session")
def cards(compiler, tmp_path_factory):
    return Cards(tmp_path_factory.mktemp("cards"))


@pytest.fixture(scope="session")
def cards_with_triton(compiler, tmp_path_factory):
    """Only those get an executor, which takes seconds to build. They have NCCL too."""
    cards = Cards(tmp_path_factory.mktemp("cards"))
    (cards.packages / "triton").mkdir()
    cards.add_library("libnccl.so.2", {f"nccl{name}": 0 for name in _COLLECTIVES.split()})
    return cards
