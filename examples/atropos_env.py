"""An environment on `atroposlib`, which pays for the share of digits in an answer.

    uv tool install atroposlib
    ratoon train --task atropos --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 15 --lr 1e-3 \\
      --atropos-env "uv run --no-project --with atroposlib examples/atropos_env.py"

Give it the model's name as an argument if that is another one.
"""

import asyncio
import os
import random
import sys

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig, ScoredDataGroup

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ["apples", "stars", "days", "miles", "coins", "birds"]


class Digits(BaseEnv):
    name = "digits"

    async def setup(self):
        self.randomness = random.Random(0)

    async def get_next_item(self):
        return f"How many {self.randomness.choice(THINGS)}?"

    async def collect_trajectories(self, item):
        async with self.server.managed_server(tokenizer=self.tokenizer) as server:
            answers = await server.chat_completion(
                messages=[{"role": "user", "content": item}], n=self.config.group_size, max_tokens=8
            )
            nodes = server.get_state()["nodes"]
        texts = [choice.message.content or " " for choice in answers.choices]
        group = ScoredDataGroup(
            tokens=[node.tokens for node in nodes],
            masks=[node.masked_tokens for node in nodes],
            inference_logprobs=[node.logprobs for node in nodes],
            scores=[sum(map(str.isdigit, text)) / len(text) for text in texts],
        )
        return group, []

    async def evaluate(self):
        """Ratoon tests with groups of the usual kind."""


async def main():
    config = BaseEnvConfig(
        tokenizer_name=MODEL,
        group_size=8,
        rollout_server_url=os.environ["ATROPOS_API_URL"],
        ensure_scores_are_not_same=False,
        use_wandb=False,
        wandb_name="digits",
        total_steps=-1,
        max_num_workers=8,
    )
    sampler = APIServerConfig(
        base_url=os.environ["RATOON_GENERATE_URL"] + "/v1",
        server_type="vllm",
        model_name=MODEL,
        api_key="none",
    )
    await Digits(config, [sampler], slurm=False).env_manager()


if __name__ == "__main__":
    asyncio.run(main())
