"""From a file of labelled texts to a classifier that answers everywhere."""

import json
import math
import sys
from io import StringIO

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ratoon
from tests.serving import serving

LABELS = {"1": "low", "5": "lower", "9": "<b>high</b>"}
ROWS = [
    (f"{first}{second} {digit * 3}", label)
    for digit, label in LABELS.items()
    for first in "cdefg"
    for second in "hijk"
]


def write(path, rows, header="Sentence,Intent"):
    path.write_text("\n".join([header, *map(",".join, rows)]))
    return path


@pytest.fixture(scope="module")
def settings(tiny_model):
    return {"model": tiny_model, "precision": "float32"}


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    test = [*((f"zz {digit * 3}", label) for digit, label in LABELS.items()), ("<i> 999", "low")]
    files = {"data": write(folder / "a.csv", ROWS), "eval_data": write(folder / "b.csv", test)}
    return ratoon.train(**settings, **files, steps=80, lr=0.02, output=folder / "run")


@pytest.fixture
def check(cli, tiny_model, tmp_path):
    """Runs ``train --dry-run`` on rows."""

    def check(rows, *flags, header="Sentence,Intent"):
        data = write(tmp_path / "rows.csv", rows, header)
        return cli("train", "--data", data, "--model", tiny_model, "--dry-run", *flags)

    return check


def test_even_the_untrained_model_answers_with_a_label(trained):
    assert {trial.prediction for trial in trained.evidence.first.trials} <= {*LABELS.values()}


def test_the_report_has_accuracy_beside_the_commonest_label_and_the_wrong_cases(trained):
    page = trained.report.read_text()

    assert (trained.summary()["metric"], trained.after) == ("accuracy", 0.75)
    assert "would score 50.0%" in page
    assert "Wrong cases: 1 of 4" in page
    assert "&lt;i&gt; 999" in page
    assert "<b>high" not in page
    assert "Leaving out the least confident" in page


def test_a_test_file_with_one_label_is_still_answered_from_all(trained, settings, tmp_path):
    data = write(tmp_path / "few.csv", [("yy 999", "LOW"), ("yy 111", "LOW")])

    result = ratoon.evaluate(**settings, data=data, adapter=trained.adapter)

    assert [trial.prediction for trial in result.evaluation.trials] == ["<b>high</b>", "LOW"]


def test_chat_serve_and_eval_agree_on_the_label_and_its_probability(
    trained, settings, cli, monkeypatch, tmp_path
):
    trial = trained.evidence.last.trials[1]
    monkeypatch.setattr(sys, "stdin", StringIO("zz 999\nzz 555\n"))
    said = cli("chat", "--lines", "--adapter", trained.adapter, "--precision", "float32").out
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "zz 555"}]
    asked = {"model": "default", "messages": messages, "temperature": 2, "max_tokens": 1}
    store = f"sqlite:///{tmp_path}/store"
    with serving(**settings, adapter=trained.adapter, database_url=store) as served:
        create = served.client.chat.completions.create
        (whole,) = create(**asked, logprobs=True).choices
        chunks = [chunk.choices[0] for chunk in create(**asked, stream=True)]
        with pytest.raises(openai.BadRequestError, match="answers with a label"):
            create(**asked, response_format={"type": "json_object"})

    assert said.splitlines()[1] == f"lower\t{trial.probability:.4f}"
    assert whole.message.content == "".join(c.delta.content or "" for c in chunks) == "lower"
    for choice in (whole, chunks[-1]):
        found = math.exp(choice.logprobs.content[0].logprob)
        assert found == pytest.approx(trial.probability, abs=1e-4)


def test_an_export_answers_with_the_label_in_stock_transformers(trained, tmp_path):
    folder = ratoon.export_adapter(trained.adapter, format="merged", output=tmp_path / "m").output
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "zz 555"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    with torch.no_grad():
        tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=9)

    assert tokenizer.decode(tokens[0]).endswith("assistant\nlower<|im_end|>")


def test_a_classifier_is_promoted_and_scored_on_a_suite_with_its_labels(
    trained, settings, tmp_path
):
    store = {"database_url": f"sqlite:///{tmp_path}/store"}
    data = write(tmp_path / "few.csv", [("yy 999", "low"), ("yy 111", "low")])
    ratoon.suites("few", save=True, data=data, **store)
    data.unlink()
    ratoon.promote(trained.output, force=True, **store)

    assert ratoon.evaluate(**settings, **store, suite="few", adapter="default@live").score == 0.5


def test_a_classifier_that_learns_to_chat_is_no_longer_held(trained, sft, run):
    result = ratoon.train(**sft, adapter=trained.adapter, output=run)
    conversation = ratoon.Conversation(adapter=result.adapter, max_tokens=2)

    conversation.say("Hello")

    assert conversation.probability is None


@pytest.mark.parametrize(
    ("rows", "flags", "code", "message"),
    [
        ([(text, "low") for text, _ in ROWS], [], 1, "intent: every row has the label 'low'"),
        ([(text, text) for text, _ in ROWS], [], 1, "intent: is free text and not labels"),
        ([*ROWS, ("new", "lowr")], [], 0, "rows.csv:62: 'lowr'; did you mean 'lower'?"),
        ([*ROWS, (" ", "low")], [], 1, "rows.csv:62: sentence: the text is empty"),
        ([*ROWS, ("new", "")], [], 1, "rows.csv:62: intent: the label is empty"),
        ([*ROWS, ("new", " LOW ")], [], 0, "the label 'LOW' is read as 'low'"),
        (ROWS, ["--columns", "label=topic"], 1, "has no column 'topic'"),
        (ROWS, ["--columns", "txt=sentence", "--task", "classify"], 2, "has no part 'txt'"),
        (ROWS, ["--columns", "sentence"], 2, "write each as part=column"),
    ],
)
def test_bad_rows_are_named_before_the_model_loads(check, rows, flags, code, message):
    finished = check(rows, *flags)

    assert finished.code == code
    assert message in finished.err


def test_test_labels_that_training_lacks_are_named(check, tmp_path):
    some = write(tmp_path / "some.csv", [("a b", "low"), ("c d", "middle")])
    none = write(tmp_path / "none.csv", [("a b", "0"), ("c d", "1")])

    assert "some.csv:3: 'middle'" in check(ROWS, "--eval-data", some).err
    assert "None of the test's labels" in check(ROWS, "--eval-data", none).err


def test_a_labels_only_row_is_kept_for_training(check):
    counts = [
        json.loads(check(rows, "--json").out)["problems"] for rows in (ROWS, [*ROWS, ("x", "y")])
    ]

    assert counts == [{"train": n, "validation": 0, "test": 12} for n in (48, 49)]


@pytest.mark.parametrize(
    "flags",
    [
        ["--columns", "text=The Words,label=b"],
        ["--columns", "text=The Words", "label=b"],
        ["--columns=text=The Words", "--seed", "1", "--columns", "label=b"],
    ],
)
def test_columns_are_named_in_any_usual_way(check, flags):
    finished = check([(*row, row[1]) for row in ROWS], *flags, "--json", header="The Words,a,b")

    assert json.loads(finished.out)["config"]["columns"] == {"text": "The Words", "label": "b"}
