"""Files and folders are whole or absent."""

import pytest

from ratoon.core.files import publishing, write_atomically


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
