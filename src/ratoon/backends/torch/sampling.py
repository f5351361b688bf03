"""Drawing answers, on either engine."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ratoon.backends.answers import Answer, begin_answers
from ratoon.backends.torch.drawing import draw
from ratoon.backends.torch.engine import Branch, Choices, Engine
from ratoon.backends.torch.tree import common_prefix
from ratoon.core.backend import Completion, Request, Sampling, Tokens

MAX_ANSWERS = 256
"""Answers under way at once, which bounds the logits of a decoding step."""

_Wave = list[tuple[Tokens, list[Answer]]]


@dataclass(frozen=True)
class Generation:
    """One call of `Sampler.sample`."""

    engine: Engine
    device: torch.device
    sampling: Sampling
    decode: Callable[[list[int]], str]
    on_token: Callable[[int, int], None] | None
    afresh: bool
    """Recompute the prompts of each unconstrained batch, even if they are cached."""

    def run(self, requests: Sequence[Request], context: int, cache_tokens: int) -> list[Completion]:
        """Answer the requests, as many at a time as ``cache_tokens`` allows."""
        answers = begin_answers(requests, self.sampling, context, self.decode, self.on_token)
        free: dict[Tokens, list[Answer]] = defaultdict(list)
        constrained: dict[Tokens, list[Answer]] = defaultdict(list)
        for answer in answers:
            request = answer.request
            (constrained if request.constraint else free)[request.prompt].append(answer)
        for wave in self._waves(free, cache_tokens):
            self._sample_unconstrained(wave)
        for wave in self._waves(constrained, cache_tokens):
            self._sample_constrained(wave)
        return [answer.completion() for answer in answers]

    def _waves(self, by_prompt: dict[Tokens, list[Answer]], budget: int) -> Iterator[_Wave]:
        """Batches of prompts, sorted to share prefixes, whose KV cache fits the budget."""
        each = self.sampling.max_tokens + self.engine.state_tokens
        most = max(1, min(MAX_ANSWERS, budget // each))
        wave: _Wave = []
        for prompt, answers in sorted(by_prompt.items()):
            for start in range(0, len(answers), most):
                grown = [*wave, (prompt, answers[start : start + most])]
                shared = common_prefix(grown[0][0], prompt)
                padded = len(grown) * (max(len(tokens) for tokens, _ in grown) - shared)
                slots = len(grown) * max(len(members) for _, members in grown)
                if wave and (slots > most or shared + padded + slots * each > budget):
                    yield wave
                    grown = grown[-1:]
                wave = grown
        if wave:
            yield wave

    def _sample_unconstrained(self, wave: _Wave) -> None:
        """Sample unconstrained answers, with one forward pass for each token."""
        prompts, groups = zip(*wave, strict=True)
        decoder = self.engine.decoder(
            prompts, max(map(len, groups)), self.sampling.max_tokens, afresh=self.afresh
        )
        branches = [Branch(index, list(range(len(group)))) for index, group in enumerate(groups)]
        while branches:
            live = [(row, b.prompt, m) for row, b in enumerate(branches) for m in b.members]
            tokens, logprobs = draw(
                decoder.logits(branches),
                [row for row, _, _ in live],
                [groups[prompt][member].randomness.random() for _, prompt, member in live],
                [self.sampling] * len(branches),
            )
            grown: dict[tuple[int, int], Branch] = {}
            for (row, prompt, member), token, logprob in zip(live, tokens, logprobs, strict=True):
                answer = groups[prompt][member]
                if answer.extend(token, logprob):
                    branch = grown.setdefault((row, token), Branch(prompt, [], (*answer.tokens,)))
                    branch.members.append(member)
            branches = list(grown.values())
        decoder.finish()

    def _sample_constrained(self, wave: _Wave) -> None:
        """Sample constrained answers. Forced tokens are computed in the next choice's pass."""
        live = [(prompt, answer) for prompt, answers in wave for answer in answers]
        while live := [(prompt, answer) for prompt, answer in live if answer.reach_choice()]:
            distinct: dict[Tokens, int] = {}
            rows = [distinct.setdefault((*p, *a.tokens), len(distinct)) for p, a in live]
            choices = Choices([answer.allowed[-1] for _, answer in live], self.device)
            columns, logprobs = draw(
                choices.restrict(self.engine.next_logits(list(distinct), choices.columns)[rows]),
                range(len(live)),
                [answer.randomness.random() for _, answer in live],
                [self.sampling] * len(live),
            )
            drawn = zip(live, choices.columns[columns].tolist(), logprobs, strict=True)
            live = [(p, a) for (p, a), token, logprob in drawn if a.extend(token, logprob)]
