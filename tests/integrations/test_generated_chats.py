import re
from collections import Counter
from itertools import combinations, groupby

import pytest

from ratoon.integrations.elizaos.chats import generate, phrasebook

SPLITS = ("train", "validation", "test")


@pytest.fixture(scope="module", params=SPLITS)
def cases(request):
    return generate(request.param, 2000)


def names_agent(case):
    return re.search(rf"\b{re.escape(case.agent)}\b", case.lines[-1][1], re.IGNORECASE) is not None


def test_splits_share_no_phrasing_name_or_topic():
    entries = [{e for group in phrasebook(split).values() for e in group} for split in SPLITS]
    assert all(a.isdisjoint(b) for a, b in combinations(entries, 2))


@pytest.mark.parametrize("split", SPLITS)
def test_cases_use_their_own_splits_names(split):
    names = [name.lower() for name in phrasebook(split)["names"]]
    speakers = {speaker.lower() for case in generate(split, 200) for speaker, _ in case.lines}
    affixes = r"^(dr\. |uncle |its_|0x)|(bot|_ai|_k|77|\.exe)$"
    assert all(name in names or re.sub(affixes, "", name) in names for name in speakers)


def test_the_seed_decides_the_cases():
    assert generate("train", 50) == generate("train", 100)[:50]
    assert generate("train", 50) != generate("train", 50, seed=1)


def test_cases_are_distinct(cases):
    assert len({(case.agent, case.channel, case.lines) for case in cases}) == 2000


def test_label_and_channel_shares(cases):
    actions = Counter(case.action for case in cases)
    channels = Counter(case.channel for case in cases)
    assert actions == pytest.approx({"RESPOND": 770, "IGNORE": 730, "STOP": 500}, abs=80)
    assert channels == pytest.approx({"group": 1500, "voice": 200, "direct": 300}, abs=100)


def test_every_kind_appears_with_one_label(cases):
    assert len({case.kind for case in cases}) == 11
    assert len({(case.kind, case.action) for case in cases}) == 11


def test_lines_are_well_formed(cases):
    for case in cases:
        assert 1 <= len(case.lines) <= 4
        assert case.lines[-1][0] != case.agent
        forbidden = "[{}@]" if case.channel == "voice" else "[{}]"
        assert not any(re.search(forbidden, text) for _, text in case.lines)


def test_labels_follow_from_the_visible_text(cases):
    for case in cases:
        agent_just_spoke = len(case.lines) > 1 and case.lines[-2][0] == case.agent
        if case.action == "IGNORE":
            assert case.channel != "direct"
        else:
            assert names_agent(case) or agent_just_spoke or case.channel == "direct"
        if case.kind in {"ambient", "other thread", "other told to stop"}:
            assert not names_agent(case)


def test_training_scenes_share_a_prefix_and_mix_labels():
    for _, group in groupby(generate("train", 400), key=lambda case: case.scene):
        scene = list(group)
        assert len(scene) == 4
        assert len({(c.agent, c.channel, c.lines[:-1], c.lines[-1][0]) for c in scene}) == 1
        assert len({case.action for case in scene}) > 1


def test_held_out_cases_have_their_own_scenes():
    assert [case.scene for case in generate("test", 50)] == list(range(50))


def test_nobody_names_themselves(cases):
    for case in cases:
        for speaker, text in case.lines:
            assert speaker.lower() not in re.findall(r"\w+", text.lower())
