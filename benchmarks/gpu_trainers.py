"""The three phases of a GRPO step, as Ratoon does them and by TRL's method."""

from dataclasses import replace
from typing import Protocol

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM
from workloads import Workload, reward

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Example, Request, Sampling, Tokens, Update

LEARNING_RATE = 1e-6


class Trainer(Protocol):
    """Keeps a step's batch from one phase to the next."""

    def sample(self, prompts: list[Tokens]) -> list[Tokens]:
        """Draw an answer to each prompt."""

    def reference(self) -> None:
        """Score the answers with the reference policy."""

    def update(self) -> None:
        """Make one optimizer step."""


class Ratoon:
    """The calls that a GRPO step makes of the backend."""

    def __init__(self, workload: Workload, settings: TorchSettings) -> None:
        self._workload = workload
        self._backend = TorchBackend(settings)
        self._backend.freeze("reference")

    def sample(self, prompts: list[Tokens]) -> list[Tokens]:
        requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
        answers = self._backend.sample(requests, Sampling(self._workload.answer_tokens))
        weight = 1 / sum(len(answer.tokens) for answer in answers)
        self._examples = [
            Example(prompt, answer.tokens, weight, advantage(answer.tokens), answer.logprobs)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return [answer.tokens for answer in answers]

    def reference(self) -> None:
        scored = self._backend.logprobs(self._examples, version="reference")
        self._examples = [
            replace(example, reference_logprobs=logprobs)
            for example, logprobs in zip(self._examples, scored, strict=True)
        ]

    def update(self) -> None:
        update = Update(LEARNING_RATE, kl_weight=self._workload.kl_weight)
        self._backend.train_step(self._examples, update)


class TrlMethod:
    """Stock `generate` on the repeated prompts, then whole sequences in micro-batches.

    This is the model's work in TRL's `GRPOTrainer` without vLLM, and none of its bookkeeping.
    The workload's sequences are equally long, so none needs padding or a mask.
    """

    def __init__(self, workload: Workload, settings: TorchSettings) -> None:
        self.micro_batch = 1
        self._workload = workload
        base = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.precision)
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
        )
        self._model = get_peft_model(base.to(settings.device), lora)
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, LEARNING_RATE, fused=True)

    def sample(self, prompts: list[Tokens]) -> list[Tokens]:
        ids = torch.tensor(prompts, device=self._model.device)
        self._sequences = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            max_new_tokens=self._workload.answer_tokens,
        )
        answers = [tuple(answer) for answer in self._sequences[:, ids.shape[1] :].tolist()]
        self._advantages = torch.tensor([[advantage(a)] for a in answers], device=ids.device)
        return answers

    def reference(self) -> None:
        with torch.no_grad(), self._model.disable_adapter():
            batches = self._sequences.split(self.micro_batch)
            self._reference = torch.cat([self._logprobs(batch) for batch in batches])

    def update(self) -> None:
        self._optimizer.zero_grad()
        columns = self._sequences, self._reference, self._advantages
        batches = zip(*(column.split(self.micro_batch) for column in columns), strict=True)
        for sequences, reference, advantages in batches:
            logprobs = self._logprobs(sequences)
            ratio, gap = (logprobs - logprobs.detach()).exp(), reference - logprobs
            losses = self._workload.kl_weight * (gap.expm1() - gap) - ratio * advantages
            (losses.sum() / self._reference.numel()).backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()

    def _logprobs(self, sequences: Tensor) -> Tensor:
        count = self._workload.answer_tokens
        with torch.autocast(sequences.device.type, torch.bfloat16):
            logits = self._model(sequences[:, :-1], use_cache=False, logits_to_keep=count).logits
        return logits.float().log_softmax(-1).gather(-1, sequences[:, -count:, None]).squeeze(-1)


def advantage(answer: Tokens) -> float:
    """Stands in for a group's advantage, whose value does not change the work."""
    return reward(str(answer)) - 0.5
