"""Files and folders are whole or absent."""

import errno
from pathlib import Path

import pytest

from ratoon.core.errors import WriteError
from ratoon.core.files import publishing, write_atomically, writing


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_text() for path in files}


def test_text_is_replaced_even_with_half_a_surrogate_pair_and_no_draft_stays(tmp_path):
    write_atomically(tmp_path / "report", "old")
    write_atomically(tmp_path / "report", "new \ud83d")

    assert contents(tmp_path) == {"report": "new \\ud83d"}


def test_a_folder_is_replaced_whole_and_only_at_the_end(tmp_path):
    with publishing(tmp_path / "adapter") as draft:
        (draft / "old").write_text("1")

    with publishing(tmp_path / "adapter") as draft:
        (draft / "new").write_text("2")
        assert contents(tmp_path / "adapter") == {"old": "1"}

    assert contents(tmp_path) == {"adapter/new": "2"}


def test_an_interrupted_publication_leaves_what_was_there(tmp_path):
    def publish(text, interrupted):
        with publishing(tmp_path / "adapter") as draft:
            (draft / "weights").write_text(text)
            if interrupted:
                raise KeyboardInterrupt

    publish("old", interrupted=False)
    with pytest.raises(KeyboardInterrupt):
        publish("new", interrupted=True)

    assert contents(tmp_path) == {"adapter/weights": "old"}


def test_a_published_folder_may_hold_folders(tmp_path):
    """A tokenizer with several chat templates saves the further ones in a folder."""
    with publishing(tmp_path / "adapter") as draft:
        (draft / "additional_chat_templates").mkdir()
        (draft / "additional_chat_templates" / "tool_use.jinja").write_text("1")

    assert contents(tmp_path) == {"adapter/additional_chat_templates/tool_use.jinja": "1"}


def test_a_folder_that_was_moved_aside_comes_back_if_the_new_one_cannot_take_its_name(
    tmp_path, monkeypatch
):
    def rename(source, target, rename=Path.rename):
        if source.suffix == ".partial":
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(source, target)

    with publishing(tmp_path / "adapter") as draft:
        (draft / "weights").write_text("old")
    monkeypatch.setattr(Path, "rename", rename)

    with pytest.raises(WriteError, match="No space"), publishing(tmp_path / "adapter") as draft:
        (draft / "weights").write_text("new")

    assert contents(tmp_path) == {"adapter/weights": "old"}


@pytest.mark.parametrize("error", [ValueError("a bug"), FileNotFoundError(errno.ENOENT, "input")])
def test_other_errors_are_not_taken_for_a_failed_write(tmp_path, error):
    with pytest.raises(type(error)), writing(tmp_path):
        raise error
