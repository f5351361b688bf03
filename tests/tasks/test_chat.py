import asyncio

import pytest

from ratoon import Reply, Reward
from ratoon.rollout.replay import demonstrate
from ratoon.tasks.chat import ChatTask
from ratoon.tasks.dataset import Files
from ratoon.tokens import Renderer
from tests.models import make_tokenizer
from tests.runs import write_jsonl

SPLITS = ("train", "validation", "test")


def rows(numbers, **fields):
    return [{"prompt": f"Q{n}", "response": "yes", **fields} for n in numbers]


def prompts(task):
    """The prompts of the training, validation and test problems."""
    return [sorted(p.row["messages"][0]["content"] for p in task.problems(s)) for s in SPLITS]


@pytest.fixture
def chat_task(tmp_path):
    def chat_task(data, held_out=None, split_seed=0, **options):
        eval_data = held_out and write_jsonl(tmp_path / "eval.jsonl", held_out)
        files = Files(write_jsonl(tmp_path / "data.jsonl", data), eval_data, split_seed)
        return ChatTask(files, **options)

    return chat_task


def test_a_fifth_is_held_out_for_the_test_and_a_tenth_of_the_rest_for_validation(chat_task):
    assert [len(split) for split in prompts(chat_task(rows(range(100))))] == [72, 8, 20]


def test_the_split_depends_on_its_seed_and_not_on_the_order_of_the_rows(chat_task):
    data = rows(range(50))
    assert prompts(chat_task(data)) == prompts(chat_task(data[::-1]))
    assert prompts(chat_task(data)) != prompts(chat_task(data, split_seed=1))


def test_a_prompt_with_several_answers_stays_on_one_side(chat_task):
    splits = prompts(chat_task(rows(range(50)) + rows(range(50), response="no")))

    assert sum(len(split) for split in splits) == 100
    assert sum(len(set(split)) for split in splits) == 50


def test_a_chat_and_its_continuation_stay_on_one_side(chat_task):
    """Every assistant turn is trained, so a continuation would teach the held-out answer."""
    more = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "yes"}]
    openings = [
        [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": f"A{n}"}]
        for n in range(50)
    ]
    data = [{"messages": chat} for opening in openings for chat in (opening, opening + more)]

    train, _, test = prompts(chat_task(data))

    assert not set(train) & set(test)


def test_rows_that_the_eval_data_has_too_are_left_out_of_training(chat_task, caplog):
    train, _, test = prompts(chat_task(rows([1, 2, 3, 4]), rows([3, 4, 5], response="no")))

    assert (train, test) == (["Q1", "Q2"], ["Q3", "Q4", "Q5"])
    assert "--eval-data has them too: 2" in caplog.text


def test_min_score_drops_lower_scores_and_keeps_rows_without_one(chat_task, caplog):
    data = rows([1], score=0.69) + rows([2], score=0.7) + rows([3]) + rows([4], score=0)

    task = chat_task(data, rows([9]), min_score=0.7)

    assert prompts(task)[0] == ["Q2", "Q3"]
    assert not task.refused
    assert "below --min-score: 2" in caplog.text


def test_an_answer_is_imitated_only_without_a_reward(chat_task):
    data = [{"prompt": "Q1", "answer": 4}]

    [imitated] = chat_task(data).problems("test")
    [rewarded] = chat_task(data, rewards=[Reward("any", lambda *_: 1)]).problems("test")

    assert imitated.demonstration.messages[-1] == {"role": "assistant", "content": "4"}
    assert (rewarded.demonstration, rewarded.row["fields"]) == (None, {"answer": 4})


def test_a_turn_that_is_context_is_shown_and_not_imitated(chat_task, caplog):
    asked = {"role": "user", "content": "Q1"}
    rude, kind = ({"role": "assistant", "content": text} for text in ("Go away.", "yes"))
    chat, renderer = [asked, rude | {"weight": 0}, asked, kind], Renderer(make_tokenizer())

    task = chat_task([{"messages": chat}, {"messages": chat[:2]}])
    [group] = demonstrate(task.problems("test"), renderer, max_length=200)

    [turn] = group.episodes[0].turns
    assert "Go away." in renderer.decode(turn.prompt)
    assert renderer.decode(turn.tokens[:-1]) == "yes"
    assert group.problem.row["messages"] == (asked, rude, asked)
    assert "every answer is marked" in task.refused[0]
    assert "marked as context: 1" in caplog.text


def test_the_recorded_answer_reaches_the_reward_but_not_the_policy(chat_task):
    heard = []

    async def policy(messages, tools=()):
        heard.extend(messages)
        return Reply("yes")

    def matching(messages, reply, row):
        return row["points"] * (reply == row["response"])

    task = chat_task(rows([1], points=3), rewards=[Reward("matching", matching)])

    assert asyncio.run(task.play(task.problems("test")[0], policy)).reward == 3
    assert heard == [{"role": "user", "content": "Q1"}]
