"""The system stage's apt script, run in the base."""

import os
import re

import pytest

from smokehouse.engines.vllm.start import SITE_SCRIPT
from smokehouse.image.context import SCRIPTS

SNAPSHOT = "20250102T000000Z"
BASE = os.environ.get("SMOKEHOUSE_BASE")  # before a fixture adds the compiler to it


@pytest.fixture
def install(docker):
    def run(preparation, package):
        script = f"{preparation}\nsh /scripts/apt-install.sh {SNAPSHOT} {package}"
        options = [
            "--rm",
            "--network=host",
            f"--volume={SCRIPTS}:/scripts:ro",
            "-eSMOKEHOUSE_APT_MIRROR",
        ]
        return docker("run", *options, BASE, "sh", "-ec", script, check=False)

    return run


@pytest.mark.parametrize(
    "preparation",
    [
        """cat >/etc/apt/apt.conf.d/here <<CONF
Acquire::Snapshots::URI::Origin::Debian "{0}/debian/@SNAPSHOTID@/";
Acquire::Snapshots::URI::Override::Label::Debian-Security "{0}/debian-security/@SNAPSHOTID@/";
CONF""",
        """echo '#clear Acquire::Snapshots;' >/etc/apt/apt.conf.d/here
echo '# {0}/debian/20240101T000000Z' >/etc/apt/sources.list.d/debian.sources""",
    ],
    ids=["from apt", "from the base's comment"],
)
def test_with_no_mirror_it_asks_for_the_snapshot_and_nothing_else(install, index, preparation):
    assert install(preparation.format(index.root), "g++").returncode != 0  # This server has none.
    archives = {path.partition("/dists/")[0] for path, _ in index.requests}
    assert archives == {f"/debian/{SNAPSHOT}", f"/debian-security/{SNAPSHOT}"}


@pytest.mark.slow
def test_a_base_that_is_newer_than_the_snapshot_still_gets_its_headers(install):
    preparation = """mkdir /run/secrets; echo "$SMOKEHOUSE_APT_MIRROR" >/run/secrets/apt-mirror
sed -i '/^Package: libc6$/,/^$/s/^Version: .*/&+later/' /var/lib/dpkg/status"""
    done = install(preparation, "libc6-dev")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "DOWNGRADED" in done.stdout


def test_ubuntu_s_three_suites_are_asked_of_its_own_snapshot(install, index):
    preparation = f"""printf 'ID=ubuntu\\nVERSION_CODENAME=noble\\n' >/etc/os-release
echo 'Acquire::Snapshots::URI::Origin::Ubuntu "{index.root}/ubuntu/@SNAPSHOTID@/";' >/etc/apt/apt.conf.d/here"""
    assert install(preparation, "g++").returncode != 0  # This server has none.
    suites = {path.rpartition("/")[0] for path, _ in index.requests}
    assert suites == {
        f"/ubuntu/{SNAPSHOT}/dists/noble{end}" for end in ("", "-updates", "-security")
    }


def test_the_standard_library_gets_bytecode_that_no_clock_can_stale(docker):
    script = """cp /scripts/*.py /site/smokehouse_site.py /tmp; cd /usr/local/lib/python3.??
rm -r json/__pycache__; python -B /tmp/prepare_python.py /opt/venv 1; touch json/*.py
/opt/venv/bin/python -B -v -c 'import json' 2>&1"""
    volumes = [f"--volume={SCRIPTS}:/scripts:ro", f"--volume={SITE_SCRIPT.parent}:/site:ro"]
    base = os.environ["SMOKEHOUSE_BASE"]
    said = docker("run", "--rm", "--network=none", *volumes, base, "sh", "-ec", script).stdout
    assert re.search(r"code object from '\S+/json/__pycache__/decoder\S+\.pyc'", said)


def test_a_limit_of_rate_is_waited_out(install, index):
    index.errors = 100
    preparation = f"""mkdir /run/secrets; echo {index.root}/debian >/run/secrets/apt-mirror
echo 'Acquire::Retries::Delay "false";' >/etc/apt/apt.conf.d/here
printf '#!/bin/sh\\necho waited $1' >/usr/local/bin/sleep; chmod +x /usr/local/bin/sleep"""
    assert "waited 20" in install(preparation, "g++").stdout
