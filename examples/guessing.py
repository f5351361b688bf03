"""A TextArena game of several turns: guess a number, told "higher" or "lower" after each try.

pip install textarena
ratoon train --task examples/guessing.py:Guessing
"""

import textarena

from ratoon import Policy, Problem, Task

GUESSES = [f"[{number}]" for number in range(100, 1000, 100)]
DEFAULTS = {
    "steps": 40,
    "batch_size": 16,
    "optimizer": "muon",
    "lr": 7e-4,
    "kl_weight": 0,
    "entropy_bonus": 0.15,  # or it settles on 500 before it has learned to read the hints
}


def new_game(seed: int):
    game = textarena.make("GuessTheNumber-v0-raw", max_number=1000, max_turns=2)  # three guesses
    game.reset(num_players=1, seed=seed)
    return game


class Guessing(Task):
    """The game's reward is how close the last guess is. A fifth of the numbers are held out."""

    defaults = DEFAULTS
    reward_range = (0, 1)

    def problems(self, split):
        seeds = {new_game(seed).game_number: seed for seed in range(5000)}
        splits = ["train", "train", "test", "train", "train"]
        kept = {number: seed for number, seed in seeds.items() if splits[number % 5] == split}
        return [Problem(str(number), {"seed": seed}) for number, seed in kept.items()]

    async def play(self, problem: Problem, policy: Policy) -> float:
        game, messages, done = new_game(problem.row["seed"]), [], False
        while not done:
            _, news = game.get_observation()
            told = "\n".join(text for sender, text, _ in news if sender == textarena.GAME_ID)
            messages.append({"role": "user", "content": told})
            reply = await policy(messages, labels=GUESSES)
            messages.append(reply.message)
            done, _ = game.step(reply.text)
        rewards, _ = game.close()
        return rewards[0]
