"""A TextArena game of several turns: see five values one by one, and stop at the highest.

pip install textarena
ratoon train --task examples/secretary.py:secretary --reward-range 0 1
"""

import textarena

from ratoon import Policy, Problem


async def secretary(problem: Problem, policy: Policy) -> float:
    """Always giving the same move wins one game in five."""
    game = textarena.make("Secretary-v0-raw")
    # TextArena seeds Python's shared generator. This game draws everything here, before any await.
    game.reset(num_players=1, seed=problem.seed)
    messages, done = [], False
    while not done:
        _, news = game.get_observation()
        told = "\n".join(text for sender, text, _ in news if sender == textarena.GAME_ID)
        messages.append({"role": "user", "content": told})
        reply = await policy(messages, labels=["[accept]", "[continue]"])
        messages.append(reply.message)
        done, _ = game.step(reply.text)
    rewards, _ = game.close()
    return rewards[0]
