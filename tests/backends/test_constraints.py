"""Under a constraint, sampler, reference and update all choose among the same allowed tokens."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from ratoon.core.backend import Continuation, Example, Request, Sampling, Update
from tests.backends.support import ATTENTION_ONLY, count_passes, flat, prefixes
from tests.models import make_tokenizer

END = 258
SAMPLING = Sampling(30, temperature=0.7, stop_tokens=(END,))
PROMPTS = [(*range(10, 30), *own) for own in [(40, 41, 42), (50,), ()]]

ORDERS = [
    (1, 2, 3, 70, 4, END),
    *(
        (1, 2, 3, 71, 5, 6, 7, side, 8, 9, size, 4, END)
        for side in (80, 81)
        for size in (90, 91, 92)
    ),
]


def one_of(answers):
    def allowed(tokens):
        return sorted({a[len(tokens)] for a in answers if a[: len(tokens)] == tokens})

    return allowed


def quoted(tokens):
    """Most of the vocabulary for three tokens, between forced ones."""
    return [(1,), *[range(20, 250)] * 3, (4,), (END,)][len(tokens)]


MIXED = (one_of(ORDERS), one_of(ORDERS[3:]), quoted, None)


def requests(constraints=MIXED):
    pairs = [(prompt, constraint) for prompt in PROMPTS for constraint in constraints] * 3
    return [Request(prompt, seed, constraint) for seed, (prompt, constraint) in enumerate(pairs)]


def examples(asked, answers):
    return [
        Example(r.prompt, a.tokens, 0.01, r.seed % 3 - 0.8, a.logprobs, allowed=a.allowed)
        for r, a in zip(asked, answers, strict=True)
    ]


def distributions(model, item, temperature):
    """For each token, the log-probabilities of the allowed ones by token, from the stock model."""
    logits = model(torch.tensor([item.prompt + item.tokens])).logits[0, len(item.prompt) - 1 : -1]
    for place, row in enumerate(logits / temperature):
        allowed = list(item.allowed[place] if item.allowed else range(len(row)))
        yield row[allowed].log_softmax(-1), allowed.index(item.tokens[place])


@pytest.mark.parametrize(
    "options", [{"prefix_tree": False}, {"token_budget": 16}, {"token_budget": 4096}], ids=str
)
def test_the_loss_and_its_gradients_are_those_of_a_brute_force(make_backend, tiny_model, options):
    backend, asked = make_backend(tuning="full", **options), requests()
    batch = [
        replace(example, reference_logprobs=(-1.0,) * len(example.tokens))
        for example in examples(asked, backend.sample(asked, replace(SAMPLING, top_p=0.9)))
    ]
    update = Update(0.0, max_grad_norm=0, temperature=0.7, kl_weight=0.05, entropy_bonus=0.1)

    result = backend.train_step(batch, update)

    model, loss, expected = AutoModelForCausalLM.from_pretrained(tiny_model), 0, []
    for example in batch:
        for logprobs, drawn in distributions(model, example, 0.7):
            logprob, gap = logprobs[drawn], -1.0 - logprobs[drawn]
            expected.append(logprob.item())
            if len(logprobs) > 1:
                gain = example.advantage * (logprob - logprob.detach()).exp()
                entropy = -(logprobs.exp() * logprobs).sum()
                loss += example.weight * (0.05 * (gap.exp() - gap - 1) - gain - 0.1 * entropy)
    loss.backward()
    assert flat(e.sampled_logprobs for e in batch) == pytest.approx(expected, abs=2e-4)
    assert flat(result.logprobs) == pytest.approx(expected, abs=2e-4)
    assert flat(backend.logprobs(batch, temperature=0.7)) == pytest.approx(expected, abs=2e-4)
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert result.grad_norm > 0.1
    torch.testing.assert_close(
        {name: parameter.grad.cpu() for name, parameter in backend.parameters.items()},
        {name: parameter.grad for name, parameter in model.named_parameters()},
        atol=1e-4,
        rtol=1e-4,
    )


@torch.no_grad()
def test_whole_answers_are_drawn_as_often_as_their_log_probabilities_say(make_backend, tiny_model):
    constraint, model = one_of(ORDERS), AutoModelForCausalLM.from_pretrained(tiny_model)
    asked = [Request(PROMPTS[0], seed, constraint) for seed in range(2000)]

    answers = make_backend(tuning="none").sample(asked, replace(SAMPLING, temperature=2.0))

    def chance(order):
        allowed = tuple(constraint(order[:n]) for n in range(len(order)))
        item = Continuation(PROMPTS[0], order, allowed=allowed)
        return sum(row[drawn] for row, drawn in distributions(model, item, 2.0)).exp().item()

    seen = Counter(answer.tokens for answer in answers)
    assert set(seen) == set(ORDERS)
    expected = [2000 * chance(order) for order in ORDERS]
    assert chisquare([seen[order] for order in ORDERS], expected, sum_check=False).pvalue > 0.01


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"),
    [*product(ATTENTION_ONLY, [60, 16384]), ("linear_attention", 200)],
)
def test_tree_and_plain_paths_make_the_same_choices(make_backend, architecture, cache_tokens):
    tree = make_backend(architecture, token_budget=16, cache_tokens=cache_tokens)
    plain, sampling = (
        make_backend(architecture, prefix_tree=False),
        replace(SAMPLING, max_tokens=13),
    )

    ours, stock = tree.sample(requests(), sampling), plain.sample(requests(), sampling)

    assert [answer.tokens for answer in ours] == [answer.tokens for answer in stock]
    assert flat(a.logprobs for a in ours) == pytest.approx(
        flat(a.logprobs for a in stock), abs=2e-4
    )


def test_a_recurrent_model_follows_a_constraint_too(make_backend):
    backend, asked = make_backend("recurrent"), requests([one_of(ORDERS), quoted])[:4]

    answers = backend.sample(asked, SAMPLING)

    scored = backend.logprobs(examples(asked, answers), temperature=0.7)
    assert flat(scored) == pytest.approx(flat(a.logprobs for a in answers), abs=2e-4)


def test_a_pass_is_made_only_for_a_choice_and_a_forced_tail_is_never_read(make_backend):
    backend, asked = make_backend(), requests([one_of(ORDERS)]) * 2
    passes, whole_vocabulary = count_passes(backend), []
    head = backend.engine.model.get_output_embeddings()
    head.register_forward_hook(lambda *_: whole_vocabulary.append(True))

    answers = backend.sample(asked, replace(SAMPLING, temperature=3.0))
    backend.train_step(examples(asked, answers), Update(0.0))

    read = prefixes(r.prompt + a.tokens[:-3] for r, a in zip(asked, answers, strict=True))
    *sampling, update = passes
    assert len(sampling) == 3
    assert sum(sampling) == update == len(read)
    assert not whole_vocabulary


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_an_answer_without_a_choice_is_certain_and_teaches_nothing(make_backend, prefix_tree):
    backend, asked = make_backend(prefix_tree=prefix_tree), requests([one_of(ORDERS[:1])])

    answers = backend.sample(asked, SAMPLING)
    result = backend.train_step(examples(asked, answers), Update(0.1, entropy_bonus=0.1))

    assert {(a.tokens, a.logprobs, a.cut_off) for a in answers} == {(ORDERS[0], (0,) * 6, False)}
    assert (result.loss, result.grad_norm, set(flat(result.logprobs))) == (0, 0, {0})


@pytest.mark.parametrize("limit", [2, 3, 4, 6])
def test_the_token_limit_cuts_forced_text_off_too(make_backend, limit):
    asked = [Request(PROMPTS[0], 0, one_of([*ORDERS[1:], (1, 2, 3, 72, 5, 6, 7, END)]))]

    (answer,) = make_backend().sample(asked, replace(SAMPLING, max_tokens=limit))

    assert len(answer.tokens) == len(answer.logprobs) == len(answer.allowed) == limit
    assert answer.cut_off


def test_greedy_takes_the_likeliest_allowed_token_and_stop_strings_do_not_apply(make_backend):
    backend, stop = make_backend(), make_tokenizer().decode([2])
    asked = [Request(PROMPTS[0], 0, one_of([(1, 2, token, END) for token in (70, 71)]))]

    (answer,) = backend.sample(asked, replace(SAMPLING, temperature=0, stop=(stop,)))

    assert answer.tokens[-1] == END
    assert 0.5 < torch.tensor(answer.logprobs[2]).exp() < 1


def test_a_constrained_answer_depends_on_its_seed_and_not_on_its_batch(make_backend):
    backend, asked = make_backend(), requests()[:8]

    together = backend.sample(asked, SAMPLING)

    assert [a.tokens for a in together] == [backend.sample([r], SAMPLING)[0].tokens for r in asked]


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_in_bfloat16_a_fresh_answer_has_a_ratio_near_one(make_backend, tuning):
    backend, asked = make_backend(tuning=tuning, precision="bfloat16"), requests()[:3]

    answers = backend.sample(asked, SAMPLING)
    result = backend.train_step(examples(asked, answers), Update(0.0, temperature=0.7))

    assert flat(result.logprobs) == pytest.approx(flat(a.logprobs for a in answers), abs=0.2)


def test_an_adapter_on_the_output_layer_is_not_bypassed(make_backend, tiny_model, tmp_path):
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    asked = requests([one_of(ORDERS)])[:1]

    (answer,) = make_backend(adapter=tmp_path, tuning="none").sample(asked, SAMPLING)

    (item,) = examples(asked, [answer])
    expected = [row[drawn].item() for row, drawn in distributions(adapted, item, 0.7)]
    assert answer.logprobs == pytest.approx(expected, abs=2e-4)
