import os
import signal

import pytest

from embpack.storage import atomic, check_output, staged_file, staged_folder

OLD = {"config": "old", "weights": "old", "shard": "old", "notes/mine": "keep"}
NEW = {"config": "new", "weights": "new", "notes/mine": "keep"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def replace(folder):
    with staged_folder(folder, stale=["shard", "../outside"]) as staged:
        fill(staged, {"config": "new", "weights": "new"})


@pytest.fixture
def folder(tmp_path):
    fill(tmp_path / "model", OLD)
    return tmp_path / "model"


@pytest.mark.parametrize("way", ["exchange", "two renames", "working directory", "link"])
def test_a_folder_is_replaced_and_other_files_are_kept(folder, way, monkeypatch):
    fill(folder.parent, {"outside": "keep"})
    (folder.parent / "link").symlink_to(folder)
    monkeypatch.setattr(atomic, "_LINUX", atomic._LINUX and way != "two renames")
    monkeypatch.chdir(folder if way == "working directory" else folder.parent)
    replace(folder.parent / "link" if way == "link" else folder)
    assert contents(folder) == NEW
    assert {path.name for path in folder.parent.iterdir()} == {"model", "outside", "link"}
    assert (folder.parent / "link").is_symlink()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("step", "expected"),
    [("_settle", OLD), ("_carry_over", OLD), ("_exchange", NEW)],
)
def test_being_killed_after_any_step_leaves_one_whole_model(folder, step, expected):
    if not (child := os.fork()):
        try:
            run = getattr(atomic, step)
            setattr(atomic, step, lambda *args: (run(*args), os.kill(os.getpid(), signal.SIGKILL)))
            replace(folder)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert contents(folder) == expected


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_failed_write_leaves_nothing_behind(folder, is_folder):
    def write():
        with staged_folder(folder) if is_folder else staged_file(folder / "weights") as staged:
            (staged / "weights" if is_folder else staged).write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents(folder.parent) == {f"model/{name}": text for name, text in OLD.items()}


def test_outputs_are_checked_before_the_work(folder):
    check_output(folder / "new" / "deeper", force=False)
    check_output(folder, force=True)
    with pytest.raises(FileExistsError, match="--force"):
        check_output(folder, force=False)
    with pytest.raises(NotADirectoryError, match="config is a file"):
        check_output(folder / "config" / "out", force=True)
