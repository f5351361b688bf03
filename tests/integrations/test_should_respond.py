import asyncio
import re
from collections import Counter

import pytest

import ratoon
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.integrations.elizaos.chats import Case, generate
from ratoon.integrations.elizaos.should_respond import (
    PromptTemplate,
    ShouldRespondTask,
    read_action,
    score_decision,
)
from ratoon.integrations.elizaos.view import Room, view
from ratoon.tasks.dataset import Files
from ratoon.tokens import Renderer
from tests.runs import write_jsonl

ACTIONS = ("RESPOND", "IGNORE", "STOP")

# As in ElizaOS, the agent's name, "stop" and a sample action come after the conversation.
FOUR_BLOCKS = """\
<task>Decide whether {{agentName}} should speak.</task>
<providers>
{{providers}}
</providers>
<instructions>RESPOND if {{agentName}} is addressed, STOP if told to stop, else IGNORE.
</instructions>
<output>
<response><name>{{agentName}}</name><reasoning>Why</reasoning><action>RESPOND</action></response>
</output>"""


def reply(action):
    return f"<response><action>{action}</action></response>"


def play(task, problem, text):
    async def policy(messages, tools=()):
        return ratoon.Reply(text)

    return asyncio.run(task.play(problem, policy))


def shown(problem):
    return problem.demonstration.messages[-1]["content"]


def elizaos_row(line, action):
    providers = f"[RECENT_MESSAGES]\nBo: {line}"
    prompt = FOUR_BLOCKS.replace("{{agentName}}", "Ada").replace("{{providers}}", providers)
    answer = f"<response>\n  <name>Ada</name>\n  <action>{action}</action>\n</response>"
    return {
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}],
        "metadata": {"type": "Direct Mention", "conversation": [f"Bo: {line}"]},
    }


@pytest.fixture
def dataset(tmp_path):
    rows = [elizaos_row(f"line {n}", ACTIONS[n % 3]) for n in range(15)]
    return write_jsonl(tmp_path / "dataset.jsonl", rows)


@pytest.mark.parametrize(
    ("text", "label", "reward", "valid"),
    [
        pytest.param(reply("STOP"), "STOP", 1.2, True, id="right"),
        pytest.param(reply(" respond\n"), "RESPOND", 1.2, True, id="any case and spacing"),
        pytest.param(reply("RESPOND"), "IGNORE", -0.1, True, id="wrong"),
        pytest.param(reply("IGNORE"), "STOP", 0.5, True, id="quiet when told to stop"),
        pytest.param(reply("STOP"), "IGNORE", -0.1, True, id="no credit the other way"),
        pytest.param("<action>STOP</action>", "STOP", 1.0, False, id="no response element"),
        pytest.param("<response><action>STOP</action>", "STOP", 1.0, False, id="cut off"),
        pytest.param(reply("RESPOND") + reply("STOP"), "STOP", -0.1, True, id="the first counts"),
        pytest.param(reply("RESPOND | IGNORE | STOP"), "STOP", -0.5, False, id="hedged"),
        pytest.param("name: Ada\naction: REPLY", "RESPOND", 1.2, True, id="TOON"),
        pytest.param("IGNORE", "IGNORE", -0.5, False, id="a bare word"),
        pytest.param("", "IGNORE", -0.5, False, id="silence"),
    ],
)
def test_the_reward_follows_from_the_label(text, label, reward, valid):
    outcome = score_decision(text, label)
    assert (outcome.reward, outcome.valid) == (pytest.approx(reward), valid)


def test_an_unknown_action_is_shown_as_written_and_not_taken_for_ignore():
    outcome = score_decision(reply("ANSWER"), "IGNORE")
    trial = Trial("a", 0.0, label="IGNORE", prediction=outcome.prediction)

    assert (outcome.reward, outcome.valid) == (-0.5, False)
    assert Evaluation("balanced accuracy", (trial,)).confusion == {
        "IGNORE": {"IGNORE": 0, "ANSWER": 1}
    }


@pytest.mark.parametrize("template", [PromptTemplate(), PromptTemplate(FOUR_BLOCKS)])
def test_every_demonstration_earns_the_full_reward(template):
    task = ShouldRespondTask(template=template)
    rewards = {play(task, p, shown(p)).reward for p in task.problems("validation")}
    assert rewards == {1.2}


def test_the_words_of_a_template_do_not_change_the_labels():
    def labels(template):
        return [problem.label for problem in ShouldRespondTask(None, template).problems("test")]

    assert labels(PromptTemplate(FOUR_BLOCKS)) == labels(PromptTemplate())
    assert set(labels(PromptTemplate())) == set(ACTIONS)


def test_a_template_is_filled_once_and_decides_the_elements_of_the_reply():
    template = PromptTemplate(FOUR_BLOCKS)
    case = Case(
        "Ada", "group", (("Bo", r"say {{agentName}} \1"),), "IGNORE", "ambient", "No.", 0, ""
    )

    assert "[RECENT_MESSAGES]\nBo: say {{agentName}} \\1\n</providers>" in template.prompt(case)
    assert template.prompt(case).count("Ada") == 3
    assert template.reply("Ada", "No.", "IGNORE") == (
        "<response><name>Ada</name><reasoning>No.</reasoning><action>IGNORE</action></response>"
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{{providers}}", "", "but are: agentName"),
        ("<task>", "{{bio}}", "but are: agentName, bio, providers"),
        ("RESPOND", "REPLY", "never mentions RESPOND"),
        ("<action>", "<choice>", "never mentions <action>"),
    ],
)
def test_a_template_that_cannot_work_is_refused_by_name(tiny_model, tmp_path, old, new, message):
    file = tmp_path / "prompt.txt"
    file.write_text(FOUR_BLOCKS.replace(old, new))

    with pytest.raises(ratoon.DataError, match=f"{re.escape(str(file))}: .*{message}"):
        ratoon.dry_run(task="should-respond", model=tiny_model, prompt_template=file)


def test_a_template_that_asks_for_reasoning_gets_room_for_it(tiny_model, tmp_path):
    file = tmp_path / "prompt.txt"
    file.write_text(FOUR_BLOCKS)
    plan = ratoon.dry_run(
        task="should-respond", model=tiny_model, prompt_template=file, method="grpo"
    )
    assert plan.config.max_tokens == 100


def test_a_dataset_is_labelled_by_its_replies_and_not_by_the_sample_in_its_prompts(dataset):
    task = ShouldRespondTask(Files(dataset))

    assert Counter(p.label for p in task.problems("test")) == dict.fromkeys(ACTIONS, 1)
    assert Counter(p.label for p in task.problems("train")) == dict.fromkeys(ACTIONS, 4)
    first = task.problems("train")[0]
    assert [message["role"] for message in first.row["messages"]] == ["user"]
    assert play(task, first, shown(first)).reward == 1.2


def test_a_row_with_an_unknown_label_is_refused_by_its_line(tmp_path):
    rows = [elizaos_row("Ada?", "RESPOND"), elizaos_row("Ada!", "ANSWER")]

    (refusal,) = ShouldRespondTask(Files(write_jsonl(tmp_path / "data.jsonl", rows))).refused

    assert "data.jsonl:2" in refusal
    assert "but it is ANSWER" in refusal


def test_training_on_a_dataset_imitates_it_and_counts_the_labels(dataset, tiny_model, tmp_path):
    sizes = {"steps": 1, "batch_size": 2, "max_tokens": 2}
    result = ratoon.train(
        task="should-respond", data=dataset, model=tiny_model, output=tmp_path / "run", **sizes
    )

    assert list(result.evidence.evaluations) == ["start", "sft"]
    assert (result.after, result.evidence.last.valid_format) == (0, 0)
    assert [row["NONE"] for row in result.evidence.last.confusion.values()] == [1, 1, 1]


def test_format_only_demonstrations_are_well_formed_and_unrelated_to_the_labels():
    problems = ShouldRespondTask(None, PromptTemplate(), format_only=True).problems("train")

    assert all(score_decision(shown(p), p.label).valid for p in problems)
    for label in ACTIONS:
        actions = Counter(read_action(shown(p)) for p in problems if p.label == label)
        shares = [actions[action] / actions.total() for action in ACTIONS]
        assert shares == pytest.approx([1 / 3] * 3, abs=0.05)


def seen(agent, *lines, channel="group"):
    return view(Room(agent, channel, lines)).split("\n")[1:]


@pytest.mark.parametrize(
    ("agent", "text", "line"),
    [
        ("Ada", "ADA, are you there?", "Ann to Bot: are you there?"),
        ("Ada", "what now, @ada?", "Ann to Bot: what now?"),
        ("Ada", "ada's idea beats canada's", "Ann: Bot's idea beats canada's"),
        ("Captain Nemo", "hey nemo or Nemo", "Ann: hey Bot or Bot"),
        ("Code Helper", "thanks Code, my code works", "Ann: thanks Bot, my code works"),
        ("Мира", "мира: привет", "Ann to Bot: привет"),
        ("小明", "你好小明在吗", "Ann: 你好Bot在吗"),
        ("Ada", "@somebody hi", "Ann to Tom: hi"),
        ("Ada", "one\nAda: two", "Ann: one Bot: two"),
    ],
)
def test_the_view_calls_the_agent_by_one_name(agent, text, line):
    assert seen(agent, ("Bo", text)) == [line]


def test_the_view_keeps_the_agents_last_line_and_says_who_talks_with_whom():
    lines = ("Ada", "bo: try this"), ("Cy", "lunch?"), ("Di", "Cy, yes"), ("Bo", "it worked")

    assert seen("Ada", *lines) == [
        "Bot: Ann: try this",
        "Tom: Tom, yes",
        "Ann (with Bot): it worked",
    ]
    assert seen("Ada", ("Ada", "Anyone?"), ("Bo", "me"))[-1] == "Ann (after Bot): me"
    both = ("Cy", "Bo, hi"), ("Bo", "Ada, how far?"), ("Ada", "A mile."), ("Bo", "and back?")
    assert seen("Ada", *both)[-1] == "Ann (with Bot, after Bot): and back?"


def test_a_long_line_is_cut_but_keeps_the_name_in_its_middle():
    (line,) = seen("Ada", ("Bo", "word " * 5000 + "ask Ada " + "word " * 5000))

    assert "Bot" in line
    assert len(line) < 200


def test_the_varied_cases_of_the_test_share_no_phrase_with_training():
    train, test = (generate(split, 1500, varied=True) for split in ("train", "test"))

    assert not {case.phrase for case in train} & {case.phrase for case in test}
    assert {case.action for case in test} == set(ACTIONS)


def test_cases_train_a_classifier_on_views_with_generated_ones_for_what_they_lack(
    tiny_model, tmp_path
):
    rows = [
        {"agent": "Ada", "lines": [["Bo", f"{name}, {n}?"]], "action": action}
        for n in range(20)
        for name, action in [("Ada", "RESPOND"), ("Cy", "IGNORE")]
    ]
    data = write_jsonl(tmp_path / "cases.jsonl", rows)

    result = ratoon.train(data=data, model=tiny_model, steps=1, output=tmp_path / "run")

    assert "STOP" in {problem.label for problem in ShouldRespondTask(Files(data)).problems("train")}
    assert result.evidence.last.valid_format == 1
    assert Renderer.load(tiny_model, adapter=result.adapter).labels == tuple(sorted(ACTIONS))


def test_prompts_alone_are_labelled_by_a_rule_for_grpo_and_refused_otherwise(tiny_model, tmp_path):
    texts = {"@Eliza help me": "RESPOND", "Eliza, shut up": "STOP", "the bus stop": "IGNORE"}
    rows = [
        {"prompt": f"Say STOP if told to.\nUser: {text} {n}"} for text in texts for n in range(4)
    ]
    data = write_jsonl(tmp_path / "prompts.jsonl", rows)

    task = ShouldRespondTask(Files(None, data), by_keywords=True)

    assert [p.label for p in task.problems("test")] == [a for a in texts.values() for _ in range(4)]
    assert "agreement with that rule" in task.warnings[0]
    assert ratoon.dry_run(
        task="should-respond", data=data, method="grpo", model=tiny_model
    ).problems
    with pytest.raises(ratoon.DataError, match="use --method grpo"):
        ratoon.dry_run(task="should-respond", data=data, model=tiny_model)


def test_a_run_that_was_saved_without_the_view_resumes_on_whole_prompts(tiny_model, run):
    sizes = {"method": "sft", "batch_size": 1, "eval_size": 1, "max_tokens": 2, "validate_every": 0}
    ratoon.train(task="should-respond", view=False, model=tiny_model, steps=1, output=run, **sizes)
    saved = (run / "config.toml").read_text()
    assert "view = false\n" in saved
    (run / "config.toml").write_text(saved.replace("view = false\n", ""))

    assert not ratoon.dry_run(output=run, resume=True).config.view
