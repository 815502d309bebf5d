"""The script that fetches an sdist under a plain `docker build`, with a real pip."""

import os
import subprocess
import sys

import pytest

from smokehouse.image.context import SCRIPTS


@pytest.mark.parametrize("way", ["variable", "file", "page"])
def test_it_looks_where_pip_is_told_to(project, index, tmp_path, way):
    (sdist := tmp_path / "demo-1.0.tar.gz").write_bytes(b"source")
    index.add(sdist)
    index.dated, index.login = False, "me:pass/word"
    with_login = index.url.replace("//", "//me:pass%2Fword@")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {with_login if way == 'file' else index.url}"
    )
    variables = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
    if way != "file":
        variables |= (
            {"PIP_INDEX_URL": with_login}
            if way == "variable"
            else {"PIP_FIND_LINKS": f"{with_login}/demo/"}
        )
    with_pip = os.path.realpath(sys.executable)
    command = [with_pip, SCRIPTS / "fetch_sdist.py", "demo", sdist.name, project.folder]
    subprocess.run(command, env=os.environ | variables, check=True)
    assert (project.folder / sdist.name).read_bytes() == b"source"
