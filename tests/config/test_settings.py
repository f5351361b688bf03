"""How defaults, a config file and arguments add up."""

import pytest

import ratoon
from ratoon.config.settings import Positive, extended_by
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.settings import TrainConfig
from tests.runs import code


@pytest.fixture
def resolve(tiny_model, chats, tmp_path):
    def resolve(toml="", **arguments):
        file = tmp_path / "config.toml"
        file.write_text(toml)
        settings = {"task": "chat", "data": chats, "model": tiny_model} | arguments
        return ratoon.dry_run(file, **settings).config

    return resolve


def test_arguments_override_the_file_which_overrides_the_defaults(resolve):
    config = resolve("seed = 1\nlora-rank = 4", seed=2)
    assert (config.seed, config.lora_rank, config.group_size) == (2, 4, 8)


def test_an_argument_equal_to_the_default_still_overrides_the_file(resolve):
    assert resolve("seed = 1", seed=0).seed == 0


def test_steps_override_the_epochs_and_the_stage_lengths_of_the_file(resolve):
    config = resolve(
        "epochs = 2\ngrpo_steps = 9", method="sft+grpo", reward=code("letters"), steps=5
    )
    assert (config.sft_steps, config.grpo_steps) == (5, 5)


def test_a_stage_setting_overrides_the_general_one_beside_it(resolve):
    config = resolve(method="sft+grpo", reward=code("letters"), lr=0.1, grpo_lr=0.2)
    assert (config.sft_lr, config.grpo_lr) == (0.1, 0.2)


def test_the_file_overrides_the_defaults_of_the_task(resolve):
    config = resolve("method = 'grpo'\nsteps = 3", task="should-respond", data=None)
    assert (config.method, config.grpo_steps, config.max_tokens) == ("grpo", 3, 8)


def test_chats_are_imitated_unless_there_is_a_reward(resolve):
    assert resolve().method == "sft"
    assert resolve(reward=code("letters")).method == "grpo"


def test_full_tuning_lowers_only_the_default_learning_rate(resolve):
    assert (resolve(lora=False).sft_lr, resolve().sft_lr) == (3e-5, 1e-3)
    assert resolve(lora=False, lr=0.5).sft_lr == 0.5


def test_relative_paths_are_saved_as_absolute_ones(resolve, chats, monkeypatch):
    monkeypatch.chdir(chats.parent)
    assert resolve(data=chats.name).data == chats


def test_settings_of_a_stage_that_will_not_run_are_named(sft, caplog):
    ratoon.dry_run(**sft, kl_weight=0.1, group_size=4)

    assert "No effect without a grpo stage: --group-size, --kl-weight." in caplog.text


def test_a_tasks_rates_go_with_its_optimizer_and_its_few_grpo_steps_with_its_method(tiny_model):
    settings = {"task": "should-respond", "view": False, "model": tiny_model, "method": "grpo"}

    config = ratoon.dry_run(**settings, optimizer="adamw").config

    assert (config.grpo_lr, config.grpo_steps) == (1e-4, 50)


class Clipped(Grpo):
    """An algorithm in one class."""

    clipped_at: Positive = 1.0

    def compare(self, rewards):
        return [min(lead, self.clipped_at) for lead in super().compare(rewards)]


def test_a_registered_part_brings_its_settings_and_gets_them_back():
    config = extended_by(Clipped)(TrainConfig).read({"clipped_at": 0.5, "scale_rewards": False})

    assert config.part(Clipped).advantages([0, None, 4]) == [-2, None, 0.5]


def test_a_part_cannot_declare_a_setting_that_another_has():
    class Clashing(Grpo):
        max_steps: int = 3

    with pytest.raises(TypeError, match="Clashing declares max_steps"):
        extended_by(Clashing)(TrainConfig)
