"""Every setting of every command. A flag, a TOML key and a Python argument share one name."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ratoon.workflows.settings.base import Count, CountOrZero, NonNegative, Positive, Settings
from ratoon.workflows.settings.bridge import BridgeConfig
from ratoon.workflows.settings.online import OnlineConfig
from ratoon.workflows.settings.services import ServiceConfig
from ratoon.workflows.settings.trading import TradingConfig


def _none_empty(texts: tuple[str, ...]) -> tuple[str, ...]:
    if not all(texts):
        raise ValueError("each text needs a character")
    return texts


def _no_spelled_booleans(arguments: dict[str, Any]) -> dict[str, Any]:
    """To a template, the text "false" is true."""
    spelled = {"true": True, "false": False}
    return {name: spelled.get(str(value).lower(), value) for name, value in arguments.items()}


class StoreConfig(Settings):
    """Where trajectories are kept."""

    database_url: Annotated[str | None, Field(repr=False)] = None
    """Ratoon's store or Babylon's database. By default DATABASE_URL, or a file in ./.ratoon."""


class LogsConfig(StoreConfig):
    """Which trajectories are used."""

    data: Path | None = None
    """A file or folder of logs, in place of the store."""
    lookback_hours: Positive | None = None
    """Use only trajectories that began this recently. By default all."""
    min_actions: Count = 1
    """Leave out trajectories with fewer steps."""
    min_agents: Count = 2
    """Leave out a window's scenario if it has fewer trajectories to compare."""
    min_trajectories: Count = 1
    """Stop with an error if fewer trajectories are ready."""
    max_trajectories: Count = 5000
    """Use at most this many, from the latest windows."""
    logged_archetype: str | None = None
    """Use only trajectories that were recorded with this archetype."""
    served_by: str | None = None
    """Use only the calls that were captured under this name in the registry."""
    unrewarded: bool = False
    """Use captured calls that have no reward as well, for a judge or fresh answers to score."""


class CallsConfig(Settings):
    """Which of a trajectory's calls become examples."""

    max_steps: Count | None = None
    """Use at most this many steps of a trajectory, from its end."""
    purpose: tuple[str, ...] = ()
    """Use only calls with this purpose, such as action. May be repeated."""
    render_steps: bool = False
    """Make up a call from the state and action of a step that has none."""
    think: bool = False
    """Put a call's recorded reasoning before its answer, in a think block."""


class ScoringConfig(Settings):
    """How trajectories, and fresh answers to their prompts, are scored."""

    archetype: str | None = None
    """Score by this role's aim, such as trader. By default by the recorded outcome alone."""
    rubrics: Path | None = None
    """A file of archetypes to use in place of the built-in ones."""
    judge_model: str | None = None
    """Have this model rank each group: its name at the endpoint, or a hub name or a folder."""
    judge_url: str | None = None
    """The judge's OpenAI-compatible endpoint, or "local". By default OPENAI_BASE_URL or OpenAI."""
    judge_temperature: NonNegative = 0.0
    """The temperature of the judge."""


class ScoreConfig(ScoringConfig, LogsConfig):
    """The settings of `score`."""


class ModelConfig(Settings):
    """Which model runs, and how it answers."""

    model: str | None = None
    """A hub name or a folder. By default the adapter's base, or one that suits the hardware."""
    adapter: Path | None = None
    """A PEFT folder to put on the model."""
    backend: Literal["cpu", "cuda", "mlx", "tinker"] | None = None
    """Where it runs. By default a CUDA GPU if there is one, and else the CPU."""
    remote_timeout: Positive = 600.0
    """Seconds to wait for Tinker, vLLM or Atropos."""
    precision: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 where the hardware has it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides all randomness but the held-out split."""
    max_tokens: Count = 256
    """The longest answer."""
    max_length: Count = 4096
    """The longest prompt, or supervised prompt and answer, in tokens."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that make up this share."""
    stop: Annotated[tuple[str, ...], AfterValidator(_none_empty)] = ()
    """A text that ends an answer. May be repeated."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_args: Annotated[dict[str, Any], AfterValidator(_no_spelled_booleans)] = Field(
        default_factory=dict
    )
    """Arguments of the chat template, as JSON: '{"enable_thinking": false}'."""
    token_budget: Count | None = None
    """Tokens in one forward pass, which bounds the memory of training."""
    cache_tokens: Count | None = None
    """Tokens cached at once, which bounds the memory of sampling."""
    prefix_tree: bool = True
    """Compute shared tokens once. Without it, the stock model runs each sequence alone."""


class TaskConfig(BridgeConfig, TradingConfig, ScoringConfig, CallsConfig, LogsConfig, ModelConfig):
    """Which problems there are, and how they are scored."""

    task: str | None = None
    """should-respond, chat, trading, logs, atropos, or file.py:name."""
    data: Path | None = None
    """The task's rows as JSONL or CSV, or a file or folder of logs in place of the store."""
    method: Literal["sft", "grpo", "dpo", "sft+grpo", "sft+dpo"] | None = None
    """How the task is learned, which can decide its score. By default the task's choice."""
    eval_data: Path | None = None
    """Held-out rows. Without them, a share of the data is held out."""
    split_seed: int = 0
    """Decides which rows are held out."""
    eval_size: Count | None = None
    """Score at most this many held-out problems."""
    min_score: float = 0.7
    """Leave out rows that have a score below this."""
    reward: tuple[str, ...] = ()
    """For chat and logs: file.py:name, or file.py:name:weight. May be repeated."""
    prompt_template: Path | None = None
    """For should-respond: a text file with {{agentName}} and {{providers}}."""
    offline: Literal["outcomes", "resample"] | None = None
    """For logs: train the recorded calls by how they turned out (default), or fresh answers."""
    top_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """For logs: supervised training imitates this share of each group, from its best."""


class SuiteConfig(StoreConfig):
    """Which saved suite is scored, and where it is kept."""

    suite: str | None = None
    """A saved suite, whose problems, seed and scoring take the place of a task's."""


class ExamConfig(SuiteConfig, TaskConfig):
    """What a policy is scored on: a task with its flags, or a saved suite."""

    split: Literal["all", "test", "validation", "train"] = "all"
    """Score all of the data, or only one of the parts that training divides it into."""
    samples: Annotated[int, Field(ge=1, le=64)] = 1
    """Rollouts of each problem. With several, the temperature is by default 1."""


class EvalConfig(ExamConfig):
    """The settings of `evaluate`."""

    baseline: bool = False
    """Make this run the one that the suite's others are held against. By default the first is."""
    dump: Path | None = None
    """A new folder for the rollouts, and for supervised and preference data made of them."""
    dump_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of all rollouts that a dump samples."""
    success_at: float | None = None
    """The least score of a dump's successful rollouts. By default 0.7, or any profit."""
    failure_below: float | None = None
    """A dump's failed rollouts score below this. By default 0.3, or any loss."""
    pair_gap: Positive = 0.2
    """The least difference in score between the two sides of a dumped pair."""


class GrpoConfig(Settings):
    """The settings that only GRPO has."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """Answers to each problem in GRPO."""
    kl_weight: NonNegative = 0.02
    """The weight of the penalty for leaving the starting policy."""
    kl_target: Positive | None = None
    """Adapt that weight to hold KL near this many nats per token."""
    kl_max: Positive | None = None
    """End GRPO once KL is above this many nats per token."""
    clip_eps: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Clip the probability ratio this far from 1."""
    clip_eps_high: Positive | None = None
    """Another distance for the upper side."""
    updates_per_batch: Count = 1
    """Optimizer steps on each batch of answers."""
    scale_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    entropy_bonus: NonNegative = 0.0
    """The weight of a bonus for entropy."""
    mask_cut_off: bool = False
    """Do not train on answers that were cut off."""
    refill_tied: CountOrZero = 0
    """Draw new problems in place of tied groups, up to this many times a step."""


class TrainConfig(ServiceConfig, OnlineConfig, GrpoConfig, TaskConfig):
    """The settings of `train`."""

    output: Path | None = None
    """The run's folder. By default a new one in ./runs."""
    profile: Path | None = None
    """A GPU profile of @elizaos/training: its file, or its name in ./config/profiles."""

    steps: Count | None = None
    """Steps in each stage."""
    epochs: Positive | None = None
    """Passes over the training problems in each stage, in place of steps."""
    batch_size: Count | None = None
    """Problems in a step."""
    lr: Positive | None = None
    """The peak learning rate."""
    sft_steps: Count | None = None
    """Steps of the supervised stage alone. By default three epochs."""
    sft_batch_size: Count | None = None
    """The batch size of the supervised stage alone. By default 8."""
    sft_lr: Positive | None = None
    """The learning rate of the supervised stage alone. By default 3e-4."""
    grpo_steps: Count | None = None
    """Steps of the GRPO stage alone. By default 50."""
    grpo_batch_size: Count | None = None
    """The batch size of the GRPO stage alone. By default 4."""
    grpo_lr: Positive | None = None
    """The learning rate of the GRPO stage alone. By default 1e-4."""
    dpo_steps: Count | None = None
    """Steps of the DPO stage alone. By default three epochs."""
    dpo_batch_size: Count | None = None
    """The batch size of the DPO stage alone. By default 8."""
    dpo_lr: Positive | None = None
    """The learning rate of the DPO stage alone. By default 1e-4."""
    dpo_beta: Positive = 0.1
    """The higher, the nearer DPO stays to the starting policy."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon is for adapters only. Its learning rates are on AdamW's scale."""
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays."""
    warmup_steps: CountOrZero | None = None
    """By default a tenth of the stage, and at most 10."""
    min_lr: NonNegative = 0.0
    """What the learning rate decays towards."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0 for no clipping."""
    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient, as in AdamW."""

    lora: bool = True
    """Train an adapter. Without it, all weights are trained, by default at lower rates."""
    lora_rank: Count = 16
    """The rank of a new adapter."""
    lora_alpha: Positive | None = None
    """The adapter's scale is alpha / rank. By default twice the rank."""
    lora_layers: Count | None = None
    """Adapt at most this many layers, from the top."""
    reset_adapter: bool = False
    """Take only the shape of the given adapter, and start its weights afresh."""
    format_only: bool = False
    """For should-respond: demonstrate random actions, which teach nothing but the format."""

    temperature: Positive = 1.0
    """The temperature of answers drawn for training."""
    eval_temperature: NonNegative = 0.0
    """The temperature of answers drawn for scoring. 0 takes the likeliest token."""

    save_every: Count = 10
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the latest to keep, besides the best on validation."""
    validate_every: CountOrZero | None = None
    """Steps between validations, or 0 for none. By default a third of the stage, at least 10."""
    wandb_project: str | None = None
    """Send the metrics to this Weights & Biases project."""
    wandb_entity: str | None = None
    """The team or user that owns the project."""
    wandb_run_name: str | None = None
    """The run's name there."""
