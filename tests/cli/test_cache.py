import os
import time

from smokehouse.files import cache_folder

from fixtures.project import fetched


def test_it_shows_the_cache_and_prunes_only_what_is_ours_and_unused(small):
    small.locked()
    old, *others = fetched(small)
    foreign = cache_folder() / "wheels/notes.txt"
    foreign.write_text("not ours")
    for path in (old.parent, foreign):
        os.utime(path, (time.time() - 40 * 86_400,) * 2)
    (wheels,) = (
        part for part in small.ok("cache", "--json").json["parts"] if part["name"] == "wheels"
    )
    assert (wheels["entries"], wheels["bytes"]) == (
        4,
        sum(p.stat().st_size for p in (old, *others)),
    )

    size = old.stat().st_size
    assert small.ok("cache", "--prune", "--json").json["freed"] == size
    assert [path.exists() for path in (old, *others)] == [False, True, True, True]
    assert "Freed" in small.ok("cache", "--prune", "0").out
    assert (any(path.exists() for path in others), foreign.exists()) == (False, True)
    assert small.run("cache", "--prune", "soon").code == 2


def test_nothing_of_the_users_is_pruned_on_a_disk_that_they_share(project, tmp_path, monkeypatch):
    own = [tmp_path / "disk" / name for name in ("conda/envs/notes.txt", "uv/archive-v0/notes.txt")]
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_text("not ours")
    monkeypatch.setenv("SMOKEHOUSE_CACHE", str(tmp_path / "disk"))
    (cache_folder() / "runs").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / ("a" * 32)).touch()
    project.ok("cache", "--prune", "0")
    assert all(path.exists() for path in (*own, tmp_path / "disk" / ("a" * 32)))
