import pytest

from smokehouse.errors import Unavailable
from smokehouse.oci.buildkit import check_builder_report

OWN = "Name:   default\nDriver: docker\n\nNodes:\nBuildKit version: v0.0.0+unknown\n"
SEPARATE = "Name:   b\nDriver: docker-container\n\nNodes:\nBuildKit version: v0.{}.2\n"


@pytest.mark.parametrize(
    ("report", "engine", "containerd", "words"),
    [
        (OWN, "20.10.24+dfsg1", True, "upgrade to Docker 26"),
        (OWN, "28.2.2", False, "turn on the containerd image store"),
        (SEPARATE.format(12), "28.2.2", True, "that takes 0.13"),
    ],
)
def test_a_builder_that_falls_short_is_told_what_to_do(report, engine, containerd, words):
    with pytest.raises(Unavailable, match=words):
        check_builder_report(report, engine, containerd)


def test_a_separate_builder_serves_any_engine():
    assert check_builder_report(SEPARATE.format(20), "24.0.7", False) is None
