import pytest

from smokehouse.lock.dates import today

from fixtures.project import BASE
from fixtures.wheels import make_wheel


@pytest.fixture
def aged(project, publish):
    """Locked as of February. Since then both dependencies have had a release."""
    publish("vllm", "1.0", "left", "right")
    for name in ("left", "right"):
        publish(name, "1")
        publish(name, "2", day="2025-06-01")
    project.locked(as_of="2025-02-01")
    return project


def test_locking_again_changes_nothing_and_needs_no_network(aged, index):
    before = aged.everything_written()
    index.close()
    assert "nothing moved" in aged.ok("lock").out
    assert aged.everything_written() == before


def test_a_new_requirement_moves_nothing_else(project, publish):
    publish("vllm", "1.0", "dep")
    publish("dep", "1")
    project.locked(as_of="none")
    publish("dep", "2")
    publish("extra", "1")
    assert project.locked(as_of="none", packages=["extra"])["dep"] == "1"
    assert "dep 1 → 2" in project.ok("lock", "--upgrade").out


def test_one_package_goes_past_the_date_alone_and_stays_there(aged, publish):
    assert "left 1 → 2" in aged.ok("lock", "--upgrade-package", "Left").out
    assert aged.versions == {"left": "2", "right": "1", "vllm": "1.0"}
    assert aged.lock["apt_snapshot"] == "2025-08-10"
    publish("extra", "1")
    assert aged.locked(as_of="2025-02-01", packages=["extra"])["left"] == "2"
    aged.ok("lock", "--upgrade")
    assert (aged.versions["left"], aged.versions["right"]) == ("2", "1")


def test_an_upgrade_that_would_drag_another_package_along_says_so(aged, publish):
    aged.ok("lock", "--upgrade-package", "left")
    publish("left", "3", "right>=2", day="2025-07-01")
    assert "name both" in aged.ok("lock", "--upgrade-package", "left").err
    aged.ok("lock", "--upgrade-package", "left", "--upgrade-package", "right")
    assert (aged.versions["left"], aged.versions["right"]) == ("3", "2")


def test_upgrading_an_unknown_package_is_bad_input(aged):
    run = aged.run("lock", "--upgrade-package", "lfet")
    assert (run.code, "did you mean `left`?" in run.err) == (2, True)


def test_upgrade_system_moves_apt_and_no_wheel(aged):
    before = aged.lock
    aged.ok("lock", "--upgrade-system")
    assert aged.lock == before | {"apt_snapshot": str(today())}


def test_moving_the_date_moves_the_wheels_and_apt(aged):
    assert aged.locked(as_of="2025-09-01") == {"left": "2", "right": "2", "vllm": "1.0"}
    assert aged.lock["apt_snapshot"] == "2025-09-01"


@pytest.mark.parametrize("command", ["render", "build", "smoke"])
def test_a_stale_lock_is_refused_with_the_command_that_mends_it(aged, command):
    aged.write(as_of="2025-02-01", packages=["left<2"])
    run = aged.run(command)
    assert run.code == 2
    assert "older than its pins.\nFix: run `smokehouse lock small`." in run.err


def test_a_rebuilt_local_wheel_makes_the_lock_stale(project):
    wheel = make_wheel(project.folder, "vllm", "1.0")
    project.locked(vllm=wheel.name)
    make_wheel(project.folder, "vllm", "1.0", {"vllm/__init__.py": "patched = True"})
    assert project.run("render").code == 2
    assert "other bytes" in project.ok("lock").out
    assert (project.images / "local" / wheel.name).read_bytes() == wheel.read_bytes()


def test_an_index_that_changes_a_locked_files_bytes_is_not_followed(aged, publish):
    publish("right", "1", files={"right.py": "surprise = True"})
    run = aged.run("lock", "--upgrade-package", "left")
    assert (run.code, "--upgrade-package right" in run.err) == (1, True)
    assert aged.versions["left"] == "1"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda text: text.replace('"python"', '<<<<<<< HEAD\n"python"', 1),
            "lock.json:5: not JSON",
        ),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade Smokehouse"),
        (lambda text: text.replace('"left-1', '"../left-1'), "packages.0.wheel.file"),
        (lambda text: "[" * 100_000, "not JSON"),
    ],
)
def test_a_damaged_lock_is_reported_and_left_as_it_is(aged, damage, words):
    path = aged.images / "lock.json"
    path.write_text(damaged := damage(path.read_text()))
    run = aged.run("lock")
    assert (run.code, words in run.err) == (2, True)
    assert path.read_text() == damaged


def test_a_base_with_another_python_is_pointed_out(project, publish):
    publish("vllm", "1.0")
    project.write(python="3.12", base=BASE.format(python="3.11"))
    assert "has Python 3.11, and small is locked for 3.12" in " ".join(
        project.ok("lock").err.split()
    )
    project.write(python="3.11")
    assert "has Python" not in project.ok("lock").err


def test_an_old_snapshot_of_the_system_is_named_until_it_is_moved(small):
    small.write()
    assert "are those of 2025-08-10, and lack" in small.ok("lock").err
    assert "security fixes" not in small.ok("lock", "--upgrade-system").err
