"""TRL's half of the suite: whole steps of its `GRPOTrainer` or `SFTTrainer`, on the CPU."""

import os

# The Hub client reads this when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from arithmetic import cpu_rate
from datasets import Dataset
from measure import Seconds, report
from peft import LoraConfig
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import Workload, prompts, reward, words


class Stopwatch(TrainerCallback):
    """Times each step, from before sampling to after the optimizer."""

    def __init__(self, precision: str) -> None:
        self.steps: list[Seconds] = []
        self._precision = precision
        self._rate = self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self._rate, self._started = cpu_rate(self._precision), time.perf_counter()

    def lap(self, phase: str) -> None:
        """End a phase, which began where the last one ended."""
        self.steps[-1][phase] = time.perf_counter() - self._started - sum(self.steps[-1].values())

    def ending(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """The method, made to end a phase when it returns."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self.lap(phase)
            return result

        return timed

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.lap("update")
        self.steps[-1]["step"] = sum(self.steps[-1].values())
        self.steps[-1]["operation"] = 2 / (self._rate + cpu_rate(self._precision))


def common_settings(workload: Workload, micro_batch: int, steps: int) -> dict[str, Any]:
    """One update a step, and neither checkpoints nor recomputation."""
    sequences = workload.prompts * workload.answers
    micro_batches, left_over = divmod(sequences, size := min(micro_batch, sequences))
    if left_over:
        raise ValueError(f"A micro-batch of {micro_batch} does not divide the answers of a step.")
    return {
        "max_steps": steps,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": micro_batches,
        "shuffle_dataset": False,
        "model_init_kwargs": {"dtype": workload.precision},
        "use_cpu": True,
        "bf16": workload.precision == "bfloat16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def grpo_settings(workload: Workload, micro_batch: int, steps: int) -> dict[str, Any]:
    """One update takes exactly one sampled batch, which spares TRL a pass for the old policy."""
    common = common_settings(workload, micro_batch, steps)
    return common | {
        "steps_per_generation": common["gradient_accumulation_steps"],
        "num_iterations": 1,
        "num_generations": workload.answers,
        "max_completion_length": workload.answer_tokens,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "beta": workload.kl_weight,
        "use_bias_correction_kl": False,
    }


def lora(workload: Workload) -> LoraConfig:
    rank = workload.lora_rank
    return LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=2 * rank
    )


def train_grpo(
    workload: Workload, tokenizer: PreTrainedTokenizerBase, texts: list[str], **settings: Any
) -> list[Seconds]:
    answers: list[tuple[int, ...]] = []

    def score(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        answers.extend(map(tuple, completion_ids))
        return [reward(text) for text in completions]

    watch = Stopwatch(workload.precision)
    trainer = GRPOTrainer(
        model=workload.model,
        args=GRPOConfig(**settings, generation_kwargs={"min_new_tokens": workload.answer_tokens}),
        train_dataset=Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
        reward_funcs=score,
        callbacks=[watch],
        peft_config=lora(workload),
    )
    for phase, method in ("sample", "_generate"), ("reference", "_generate_and_score_completions"):
        setattr(trainer, method, watch.ending(phase, getattr(trainer, method)))
    trainer.train()
    assert len(set(answers)) == len(answers) == len(texts) * workload.answers
    assert {len(answer) for answer in answers} == {workload.answer_tokens}
    return watch.steps


def train_sft(
    workload: Workload, tokenizer: PreTrainedTokenizerBase, texts: list[str], **settings: Any
) -> list[Seconds]:
    """Only the answers are trained. TRL ends each with a stop token, which counts towards it."""
    answers = [words(tokenizer, workload.answer_tokens - 1, text) for text in texts]
    watch = Stopwatch(workload.precision)
    trainer = SFTTrainer(
        model=workload.model,
        args=SFTConfig(**settings),
        train_dataset=Dataset.from_dict({"prompt": texts, "completion": answers}),
        processing_class=tokenizer,
        callbacks=[watch],
        peft_config=lora(workload),
    )
    lengths = {len(tokens) for tokens in trainer.train_dataset["input_ids"]}
    assert lengths == {workload.prompt_tokens + workload.answer_tokens}
    trainer.train()
    return watch.steps


def run(workload: Workload, steps: int, micro_batch: int) -> list[Seconds]:
    """Time that many steps, after one to warm up."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    train, configure = (
        (train_sft, common_settings) if workload.supervised else (train_grpo, grpo_settings)
    )
    # TRL logs to stdout, which is kept for the result.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for shape, count in (workload.warm_up, 1), (workload, steps):
            texts = [text for step in range(count) for text in prompts(shape, tokenizer, step + 1)]
            assert set(map(len, tokenizer(texts)["input_ids"])) == {shape.prompt_tokens}
            settings = configure(shape, micro_batch, count)
            gc.collect()  # the warm-up's model
            seconds = train(shape, tokenizer, texts, output_dir=folder, **settings)
    return seconds


if __name__ == "__main__":
    report(run)
