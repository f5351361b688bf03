"""Time whole training steps of TRL's GRPOTrainer on the CPU.

TRL is not a dependency of Ratoon, so install it first:

    uv pip install trl==1.20.0
    python benchmarks/trl_step.py --micro-batch 2 --steps 1
"""

import os

# The Hub client reads this when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from datasets import Dataset
from measure import Result
from peft import LoraConfig
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GATE, Workload, prompts, reward


class Recorder(TrainerCallback):
    """Times each step, from before sampling to after the optimizer, and keeps what it sampled."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []
        self.prompts: list[str] = []
        self.answers: list[list[int]] = []
        self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_seconds.append(time.perf_counter() - self._started)

    def score(
        self, prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: Any
    ) -> list[float]:
        """The reward function, which is where TRL shows its samples."""
        self.prompts += prompts
        self.answers += completion_ids
        return [reward(text) for text in completions]


def configure(workload: Workload, micro_batch: int, steps: int, output_dir: str) -> GRPOConfig:
    """Return the settings under which TRL does the workload and nothing more.

    One update takes exactly one sampled batch, which spares TRL its pass for old log-probabilities.
    """
    micro_batches, left_over = divmod(workload.prompts * workload.answers, micro_batch)
    if left_over:
        raise ValueError(f"A micro-batch of {micro_batch} does not divide the answers of a step.")
    return GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=micro_batches,
        steps_per_generation=micro_batches,
        num_iterations=1,
        shuffle_dataset=False,
        num_generations=workload.answers,
        max_completion_length=workload.answer_tokens,
        generation_kwargs={"min_new_tokens": workload.answer_tokens},
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        beta=workload.kl_weight,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def check_shape(
    workload: Workload, tokenizer: PreTrainedTokenizerBase, recorder: Recorder, steps: int
) -> None:
    """Fail unless the recorded steps had the shape of the workload."""
    assert len(recorder.step_seconds) == steps
    assert recorder.prompts == [
        prompt
        for step in range(steps)
        for prompt in prompts(workload, tokenizer, step)
        for _ in range(workload.answers)
    ]
    encoded = tokenizer(recorder.prompts)["input_ids"]
    assert {len(tokens) for tokens in encoded} == {workload.prompt_tokens}
    assert {len(answer) for answer in recorder.answers} == {workload.answer_tokens}
    assert len({tuple(answer) for answer in recorder.answers}) == len(recorder.prompts)


def run(workload: Workload, micro_batch: int, steps: int) -> Result:
    """Train for the given number of steps and report what they cost."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    texts = [prompt for step in range(steps) for prompt in prompts(workload, tokenizer, step)]
    recorder = Recorder()
    # TRL logs to stdout, which is kept for the result.
    with tempfile.TemporaryDirectory() as output_dir, redirect_stdout(sys.stderr):
        GRPOTrainer(
            model=workload.model,
            args=configure(workload, micro_batch, steps, output_dir),
            train_dataset=Dataset.from_dict({"prompt": texts}),
            processing_class=tokenizer,
            reward_funcs=recorder.score,
            callbacks=[recorder],
            peft_config=LoraConfig(
                task_type="CAUSAL_LM",
                target_modules="all-linear",
                r=workload.lora_rank,
                lora_alpha=2 * workload.lora_rank,
                lora_dropout=0.0,
            ),
        ).train()
    check_shape(workload, tokenizer, recorder, steps)
    return Result.of(recorder.step_seconds, recorder.answers)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training steps of TRL's GRPOTrainer.")
    parser.add_argument("--micro-batch", type=int, required=True, help="answers per backward pass")
    parser.add_argument("--steps", type=int, required=True, help="number of steps to time")
    parser.add_argument("--model", default=GATE.model, help="Hub name or local directory")
    args = parser.parse_args()
    run(replace(GATE, model=args.model), args.micro_batch, args.steps).print()


if __name__ == "__main__":
    main()
