from dataclasses import replace
from itertools import combinations

import pytest

from ratoon.core.errors import ConfigError
from ratoon.core.seeds import fingerprint
from ratoon.market import World, phrases, scenario, scenario_ids
from ratoon.market.scenarios import DIFFICULTIES

SPLITS = ("train", "validation", "test")


def pool(difficulty, split, size=200):
    return [scenario(id) for id in scenario_ids(difficulty, split)[:size]]


def test_an_id_stands_for_the_same_markets_and_news_in_every_process():
    worlds = [World(s, 7) for level in DIFFICULTIES for s in pool(level, "test", 4)]
    seen = [world.observe("agent") for world in worlds]
    assert fingerprint([(each.predictions, each.news) for each in seen]) == "1d054939acf15300"


def test_splits_share_no_id_and_no_subject():
    subjects = [
        {t.subject for s in pool("hard", split) for t in (*s.questions, *s.perps, *s.bystanders)}
        for split in SPLITS
    ]
    ids = [set(scenario_ids("easy", split)) for split in SPLITS]
    for one, other in (*combinations(subjects, 2), *combinations(ids, 2)):
        assert len(one) > 20
        assert not one & other


def test_easy_is_plain():
    scenarios = pool("easy", "train")
    assert {s.regime for s in scenarios} == {"calm", "bull", "bear", "volatile"}
    for each in scenarios:
        seen = World(each).observe("agent")
        assert (seen.balance, seen.max_stake, seen.ticks_left) == (1000, 100, 1)
        assert seen.perps == seen.posts == seen.contacts == seen.groups == ()
        assert [quote.id for quote in seen.predictions] == ["m1", "m2"]
        for topic, quote, news in zip(each.questions, seen.predictions, seen.news, strict=True):
            assert 0.4 <= quote.yes_price <= 0.6
            assert 6 <= len(quote.question.split()) <= 9
            assert 8 <= len(news.text.split()) <= 13
            assert phrases.read_news(news.text)[0] == topic.subject.lower()


def test_harder_news_is_shuffled_and_holds_lines_that_say_nothing():
    kinds = set()
    for each in pool("hard", "train", 50):
        subjects = {topic.subject.lower() for topic in (*each.questions, *each.perps)}
        read = phrases.read_news(World(each).observe("agent").news[0].text)
        kinds.add("neutral" if not read else "relevant" if read[0] in subjects else "irrelevant")
    assert kinds == {"neutral", "relevant", "irrelevant"}


@pytest.mark.parametrize("id", ["easy", "easy-test-1000", "easy-test-7", "tough-test-0001", ""])
def test_an_unknown_id_is_refused(id):
    with pytest.raises(ConfigError, match="Ids look like"):
        scenario(id)


def test_an_unknown_difficulty_or_split_or_an_impossible_stake_is_refused():
    with pytest.raises(ConfigError, match="easy, medium, hard"):
        scenario_ids("tough", "test")
    with pytest.raises(ConfigError, match="train, validation, test"):
        scenario_ids("easy", "dev")
    with pytest.raises(ConfigError, match="stake limit"):
        replace(scenario("easy-test-0000"), max_stake=0)
