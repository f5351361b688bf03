"""Ratoon's half of the suite: whole steps, from the task's text to the optimizer."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from arithmetic import cpu_rate
from measure import PHASES, Seconds, report
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from workloads import Workload, prompts, reward, words

from ratoon import Policy, Problem, Split, Task
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Sampling, Update
from ratoon.core.episodes import Episode, Group, Turn
from ratoon.core.task import EventLoop
from ratoon.rollout.player import Player
from ratoon.rollout.sources import LiveSource, ProblemSampler
from ratoon.tokens import Renderer
from ratoon.training.algorithms.base import StepRecord
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.algorithms.sft import Sft

PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass
class Checksum(Task):
    """Plays the workload's turns after a problem's text, and rewards the last answer."""

    workload: Workload
    tokenizer: PreTrainedTokenizerBase

    def problems(self, split: Split) -> Sequence[Problem]:
        return []

    async def play(self, problem: Problem, policy: Policy) -> float:
        messages = [{"role": "user", "content": problem.row["text"]}]
        for _ in range(self.workload.turns):
            reply = await policy(messages)
            seen = words(self.tokenizer, self.workload.observation_tokens, reply.text)
            messages = [*messages, reply.message, {"role": "user", "content": seen}]
        return reward(reply.text)


@dataclass
class Demonstrations:
    """Texts with random answers, which it turns into tokens within the step."""

    task: Checksum
    texts: list[str]

    def next_groups(self, count: int) -> list[Group]:
        tokenizer, length = self.task.tokenizer, self.task.workload.answer_tokens
        groups = []
        for text in self.texts:
            pair = tokenizer([text, words(tokenizer, length, text)])["input_ids"]
            groups.append(Group(Problem(text), (Episode((Turn(*map(tuple, pair)),), ()),)))
        return groups


def run(workload: Workload, steps: int) -> list[Seconds]:
    """Time that many steps, after one to warm up."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    settings = TorchSettings(
        model=workload.model,
        lora_rank=workload.lora_rank,
        lora_alpha=2 * workload.lora_rank,
        precision=workload.precision,
    )
    backend = TorchBackend(settings)
    renderer = Renderer.load(workload.model, template=PLAIN_TEXT)
    method = Sft() if workload.supervised else Grpo(kl_weight=workload.kl_weight)
    method.begin(backend)

    seconds = []
    with closing(EventLoop()) as loop:
        for number, shape in enumerate([workload.warm_up, *[workload] * steps]):
            task, texts = Checksum(shape, tokenizer), prompts(shape, tokenizer, number)
            sampling = Sampling(shape.answer_tokens)  # no stop token, so no answer ends early
            player = Player(task, backend, renderer, sampling, backend.context_length, loop)
            problems = [Problem(text, {"text": text}) for text in texts]
            source = LiveSource(player, ProblemSampler(problems, number), shape.answers)
            if shape.supervised:
                source = Demonstrations(task, texts)

            rate, started = cpu_rate(shape.precision), time.perf_counter()
            step = method.step(backend, source, shape.prompts, Update(lr=1e-6))
            whole = {"step": time.perf_counter() - started}
            whole["operation"] = 2 / (rate + cpu_rate(shape.precision))
            check_shape(shape, step)
            seconds.append({p: step.metrics.get(f"seconds/{p}", 0.0) for p in PHASES} | whole)
    return seconds[1:]


def check_shape(workload: Workload, step: StepRecord) -> None:
    """Fail unless the step did the whole workload."""
    episodes = [episode.turns for group in step.groups for episode in group.episodes]
    stride = workload.answer_tokens + workload.observation_tokens
    lengths = [workload.prompt_tokens + turn * stride for turn in range(workload.turns)]
    assert step.updated
    assert len({turns[0].tokens for turns in episodes}) == workload.prompts * workload.answers
    for turns in episodes:
        assert [len(turn.prompt) for turn in turns] == lengths
        assert {len(turn.tokens) for turn in turns} == {workload.answer_tokens}


if __name__ == "__main__":
    report(run)
