"""A program that was written against a release keeps working."""

import re
from pathlib import Path

from tests.promises.settings_page import PAGE, page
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


def test_the_page_of_settings_says_what_the_fields_do():
    assert PAGE.read_text() == page(), "Run: python -m tests.promises.settings_page"


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    broken = []
    for source in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / (file or source.name)
            text = target.read_text() if anchor and target.exists() else ""
            headings = re.findall(r"(?m)^#+ (.+)$", text.lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append(f"{source.name}: {file}#{anchor}")

    assert broken == []
