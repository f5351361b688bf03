"""A schema allows all the JSON that fits it and no other, each in the tokenizer's own spelling."""

import json
import math
import random
import re

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ratoon.core.errors import TaskError
from ratoon.tokens import Renderer, constraints
from tests.models import CHATML


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def record(**fields):
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


ACTIONS, SIDES, AMOUNTS = ["buy", "burn", "buyback"], ["yes", "no", "не знаю"], [10, 100, 2.5]
ORDER = {
    "anyOf": [
        record(action={"enum": ACTIONS}, side={"enum": SIDES}, amount={"enum": AMOUNTS}),
        record(action={"const": "wait"}),
    ]
}
ORDERS = [
    *({"action": a, "side": s, "amount": n} for a in ACTIONS for s in SIDES for n in AMOUNTS),
    {"action": "wait"},
]


@pytest.fixture(scope="module")
def tokenizer():
    """Has a token for each word of the orders, and for the pieces that it was merged from."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(map(compact, ORDERS), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )


@pytest.fixture
def renderer(tokenizer):
    return Renderer(tokenizer)


def all_answers(constraint, end, tokens=()):
    if tokens[-1:] == (end,):
        return [tokens]
    return [
        a for token in constraint(tokens) for a in all_answers(constraint, end, (*tokens, token))
    ]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (ORDER, ORDERS),
        ({"enum": [1, 10, 100, None]}, [1, 10, 100, None]),
        (
            record(amount={"type": "integer", "minimum": 8, "maximum": 101}),
            [{"amount": n} for n in range(8, 102)],
        ),
    ],
    ids=["orders", "may end or go on", "range"],
)
def test_each_value_has_one_spelling_which_is_a_demonstrations(renderer, tokenizer, schema, values):
    end = tokenizer.eos_token_id

    answers = all_answers(renderer.schemas.constraint(schema), end)

    assert sorted(answers) == sorted((*tokenizer.encode(compact(value)), end) for value in values)


def test_a_word_is_one_choice_even_just_before_free_text(renderer, tokenizer):
    constraint = renderer.schemas.constraint(
        record(side={"enum": ["yes", "no"]}, action={"type": "string"})
    )

    allowed = constraint(tuple(tokenizer.encode('{"side":"')))

    assert {tokenizer.decode([token]) for token in allowed} == {"yes", "no"}


@pytest.mark.parametrize("seed", range(10))
def test_any_walk_through_open_ended_values_ends_in_json_that_fits(renderer, seed):
    schema = record(
        why={"type": "string", "maxLength": 6},
        code={"type": "string", "pattern": "^[a-z]{4}$"},
        sizes={
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 500},
            "maxItems": 2,
        },
    )
    constraint, choose, tokens = renderer.schemas.constraint(schema), random.Random(seed).choice, ()

    while tokens[-1:] != renderer.stop_tokens:
        tokens += (choose(constraint(tokens)),)

    why, code, sizes = json.loads(renderer.decode(tokens[:-1])).values()
    assert len(why) <= 6
    assert (len(code), code.isalpha()) == (4, True)
    assert len(sizes) <= 2
    assert all(0 <= size <= 500 for size in sizes)


def test_a_schema_is_compiled_once_and_only_the_latest_are_kept(tokenizer, monkeypatch):
    compiled, compile_ = [], constraints.Schemas._compile
    monkeypatch.setattr(
        constraints.Schemas, "_compile", lambda *a: compiled.append(a) or compile_(*a)
    )
    monkeypatch.setattr(constraints, "CACHED_SCHEMAS", 2)
    monkeypatch.setattr(constraints, "CACHED_PREFIXES", 2)
    constraint = Renderer(tokenizer).schemas.constraint

    for value in [1, 1, 2, 1, 3, 4, 1]:
        constraint({"const": value})

    assert [re.findall(r'"const": ?(\d)', text) for _, text in compiled] == [[n] for n in "12341"]


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "string", "minLength": 3, "maxLength": 1}, "minLength"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": []}, "Unsatisfiable"),
        ({"$ref": "#"}, "no JSON fits"),
        ({"const": math.nan}, "not JSON compliant"),
        ({"enum": {1, 2}}, "not JSON serializable"),
        ('{"type": "string"}', "must be a dict"),
        (nested(200), "recursion"),
        (nested(5000), "recursion"),
        ({"enum": ["a<|im_end|>", "b"]}, "token that ends"),
    ],
    ids=range(12),
)
def test_a_schema_that_cannot_be_followed_is_refused_with_the_reason(renderer, schema, reason):
    with pytest.raises(TaskError, match=f"JSON schema cannot be used: .*{reason}"):
        all_answers(renderer.schemas.constraint(schema), *renderer.stop_tokens)
