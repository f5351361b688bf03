"""What a policy is scored on: a task with its flags, or a saved suite."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Generic, TypeVar

from ratoon.config.settings import Mark, Settings, flag
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split, Task
from ratoon.evaluation.evaluator import RECORDED_METRICS, Evaluator
from ratoon.evaluation.settings import FIXED, EvalSetConfig
from ratoon.evaluation.suites import SavedSuite, read_suite
from ratoon.evaluation.trained_on import as_held_out, marks_of, unseen
from ratoon.rollout.player import Plays
from ratoon.store.store import open_store
from ratoon.tasks.builder import BuildContext, SavedProblems
from ratoon.tasks.chat import try_rewards
from ratoon.tasks.judged import with_judge
from ratoon.tasks.settings import TaskConfig, checked_problems
from ratoon.tasks.user_code import Passed, code_fingerprint

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=EvalSetConfig)


@dataclass(frozen=True)
class EvalSet(Generic[Config]):
    """Everything that decides a score, but the policy.

    Example:
        >>> found = load_eval_set(EvalSetConfig(suite="nightly"), BuildContext(loop, progress))
        >>> model = ModelSetup(found.config)
        >>> player = Player.of(model, found.task, model.load(), found.config.temperature, loop)
        >>> found.evaluator(player).evaluate().score
    """

    config: Config
    """Resolved: its sampling settings are the suite's, or else the given ones or the task's."""
    task: Task
    """Plays and scores the problems. For a saved suite, the task has no problems of its own."""
    problems: Sequence[Problem]
    seed: int

    def evaluator(self, player: Plays) -> Evaluator:
        samples, stated = self.config.samples, self.config.reward_range
        return Evaluator(player, self.problems, self.seed, samples, reward_range=stated)


def load_eval_set(config: Config, context: BuildContext) -> EvalSet[Config]:
    """Read the problems of a task or of a saved suite. No model is loaded."""
    if config.suite is None:
        return _of_task(config.with_task(), context)
    with open_store(config, must_exist=True) as store:
        saved = read_suite(store, config.suite)
    return reopen_suite(saved, config, context)


def load_suite(name: str, config: Settings, context: BuildContext) -> EvalSet[EvalSetConfig]:
    """Load a saved suite, with the model, hardware and template settings of ``config``."""
    own = config.part(EvalSetConfig, without=FIXED).model_copy(update={"suite": name})
    return load_eval_set(own, BuildContext(context.loop, context.progress))


def draw_problems(
    problems: Mapping[Split, Sequence[Problem]], split: Split, config: TaskConfig
) -> tuple[Sequence[Problem], int]:
    """The problems to score, and their seed."""
    chosen = problems[split]
    if config.eval_size and config.eval_size < len(chosen):
        indices = random.Random(config.split_seed).sample(range(len(chosen)), config.eval_size)
        chosen = [chosen[index] for index in sorted(indices)]
    return chosen, derive_seed(config.seed, split)


def to_suite(name: str, found: EvalSet[Any]) -> SavedSuite:
    """The problems as a suite, just as it would come back from the store."""
    config, builder, problems = found.config, found.config.builder, tuple(found.problems)
    if builder.shares_world:
        raise ConfigError("A server makes this task's worlds, so they cannot be saved as a suite.")
    if config.split == "train":
        raise ConfigError("A suite is for held-out problems, so it cannot be of --split train.")
    kept = SavedProblems(found.task.metric, problems, builder.scenarios(found.task, problems))
    settings = config.model_copy(
        update={"rubrics": config.rubrics and config.rubrics.resolve()}
    ).saved()
    code = (config.task, *config.reward)
    suite = SavedSuite(
        **vars(kept),
        name=name,
        seed=found.seed,
        settings={key: value for key, value in settings.items() if key in FIXED},
        code=tuple(map(code_fingerprint, code)),
        from_python=any(isinstance(text, Passed) for text in code),
        rules=builder.rules(kept),
        release=version("ratoon"),
    )
    return SavedSuite.read(suite.record(), f"The suite {name}")


def reopen_suite(saved: SavedSuite, given: Config, context: BuildContext) -> EvalSet[Config]:
    """A saved suite, ready to be scored. The given settings may not touch what it fixes."""
    if fixed := sorted(FIXED & given.stated().keys() - given.marked(Mark.MAY_MOVE)):
        flags = ", ".join(map(flag, fixed))
        raise ConfigError(f"The suite {saved.name} fixes {flags}. Leave out what it fixes.")
    if saved.from_python and not (given.task or given.reward):
        raise ConfigError(
            f"The suite {saved.name} was saved with Python objects as its task or rewards. "
            "Pass the same ones again, from Python."
        )
    config = given.with_defaults(given.upgraded(saved.settings))
    _check_code(saved, [str(config.task), *config.reward])
    if config.builder.rules(saved) != saved.rules:
        raise ConfigError(
            "The files of --agent, the environment's library, the archetypes or the simulator have "
            f"changed since Ratoon {saved.release} saved the suite {saved.name}, so its scores "
            "would not compare. Use the same releases, files and --rubrics, or save a new suite."
        )
    if saved.release != version("ratoon"):
        logger.warning("Ratoon %s saved this suite, and may have scored otherwise.", saved.release)
    task = with_judge(config.builder.reopen(saved, context), config.builder, config, context)
    rewards = context.code.rewards(config.reward)
    context.loop.run(try_rewards(rewards, saved.problems[0]) if rewards else task.check())
    return EvalSet(config, task, saved.problems, saved.seed)


def _check_code(saved: SavedSuite, code: Sequence[str]) -> None:
    """A suite cannot hold the user's task and rewards, but it can tell whether they changed."""
    names = [saved.settings["task"], *saved.settings["reward"]]
    try:
        found = tuple(map(code_fingerprint, code))
    except ConfigError as error:
        advice = f"The suite {saved.name} needs it. If it moved, name it with --task or --reward."
        raise ConfigError(f"{error} {advice}") from None
    if found != saved.code:
        changed = (n for n, old, new in zip(names, saved.code, found, strict=False) if old != new)
        raise ConfigError(
            f"The suite {saved.name} was saved with {', '.join(names)}, and "
            f"{next(changed, 'the list of rewards')} is no longer the same, so its scores would "
            "not compare. Put the code back, name a copy of the old with --task or --reward, or "
            "save a new suite."
        )


def _of_task(given: Config, context: BuildContext) -> EvalSet[Config]:
    # The user's own data is scored in full, with nothing set aside for training.
    whole = given.split == "all" and given.builder.has_data and not given.eval_data
    task = given.build_task(replace(context, only_test=whole))
    problems = checked_problems(task, context.loop)
    split: Split = "test" if given.split == "all" else given.split
    if not problems[split]:
        raise ConfigError(f"The task has no {split} problems.")
    if split != "train":
        listed = as_held_out(task, problems[split], is_fixed=whole or bool(given.eval_data))
        problems[split], warnings = unseen(listed, marks_of(task, problems["train"]))
        for warning in warnings:
            logger.warning("%s", warning)
    defaults = {k: v for k, v in task.defaults.items() if k in EvalSetConfig.model_fields}
    temperature = task.defaults.get("eval_temperature")
    defaults["temperature"] = (temperature or 1.0) if given.samples > 1 else temperature
    config = given.with_defaults(defaults)
    if config.samples > 1 and task.metric in RECORDED_METRICS:
        raise ConfigError(f"--samples does not apply here: {task.metric} draws no answers.")
    if config.samples > 1 and not config.temperature:
        raise ConfigError("At --temperature 0, all --samples would be the same. Raise it.")
    return EvalSet(config, task, *draw_problems(problems, split, config))
