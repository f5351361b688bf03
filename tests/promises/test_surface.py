"""A program that was written against a release keeps working."""

import re
from pathlib import Path

from tests.promises.surface import pinned, present

ROOT = Path(__file__).parents[2]


def test_no_public_name_argument_flag_or_route_is_gone():
    assert sorted(pinned() - present()) == []


def test_whatever_is_new_has_been_pinned():
    assert sorted(present() - pinned()) == [], "Run: python -m tests.promises.surface"


def test_whatever_the_manual_and_the_examples_import_is_pinned():
    texts = (path.read_text() for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")])
    lines = re.findall(r"^from (ratoon[\w.]*) import (.+)$", "\n".join(texts), re.MULTILINE)
    imported = {(module, name) for module, names in lines for name in names.split(", ")}
    assert imported
    assert sorted(imported - pinned()) == []
