"""A delayed reward: what is sown in the second turn pays in the fourth, and the rest is noise.

ratoon train --task examples/harvest.py:Harvest
ratoon train --task examples/harvest.py:Harvest --credit episode   # no per-turn credit

With SmolLM2 the harvest reward begins to rise near step 27 of 45 under the first command. It has
not been trained with the second.
"""

import random

from ratoon import Outcome, Policy, Problem, Task

CROPS = {"wet": "oats", "dry": "beans"}  # which the model is never told
GREETINGS = ["Hello", "Good day", "Welcome", "Greetings"]
TIPS = [10.0, 0.0, 0.2, 0.2]  # the standard deviation of each turn's random reward
DEFAULTS = {
    "credit": "return",
    "max_tokens": 12,
    "steps": 45,
    "batch_size": 8,
    "optimizer": "muon",
    "lr": 1.2e-3,
    "kl_weight": 0,
    "lr_scheduler": "constant",
    "entropy_bonus": 0.15,
    "eval_temperature": 1,  # the likeliest crop of two could be right in both weathers by luck
}


class Harvest(Task):
    """The held-out problems have no tips, so their mean reward is the share of right crops."""

    defaults = DEFAULTS
    reward_range = (0, 1)  # of the held-out problems

    def problems(self, split):
        size = {"train": 1000, "validation": 0, "test": 40}[split]
        return [Problem(f"{split}-{n}", {"tips": split == "train"}) for n in range(size)]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        weather = random.Random(problem.seed).choice(list(CROPS))
        turns = [
            ("Greet the merchant.", GREETINGS),
            (f"Sow oats or beans. The summer will be {weather}.", list(CROPS.values())),
            ("Greet the miller.", GREETINGS),
            ("Greet the reapers.", GREETINGS),
        ]
        messages, said, rewards = [{"role": "system", "content": "You are a farmer."}], [], []
        for (question, answers), tip in zip(turns, TIPS, strict=True):
            messages.append({"role": "user", "content": question})
            reply = await policy(messages, schema={"enum": answers})
            messages.append(reply.message)
            said.append(reply.text)
            luck = random.Random(f"{problem.seed} {question} {reply.text}").gauss(0, tip)
            rewards.append(luck if problem.row["tips"] else 0.0)

        harvest = float(CROPS[weather] in said[1])
        rewards[-1] += harvest
        return Outcome(sum(rewards), {"harvest": harvest}, turn_rewards=tuple(rewards))
