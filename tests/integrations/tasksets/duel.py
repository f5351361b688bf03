"""A verifiers environment of two agents, in which the longer reply wins."""

import verifiers.v1 as vf

__all__ = ["DuelEnv", "DuelTaskset"]


class DuelData(vf.TaskData):
    round: int


class DuelTask(vf.Task[DuelData]):
    pass


class DuelTaskset(vf.Taskset[DuelTask, vf.TasksetConfig]):
    def load(self):
        return [DuelTask(DuelData(prompt="Say much.", round=n)) for n in range(20)]


class DuelConfig(vf.EnvConfig):
    left: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})
    right: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})


class DuelEnv(vf.Env[DuelConfig]):
    async def run(self, task, agents):
        left, right = await agents.left.run(task), await agents.right.run(task)
        lead = len(left.last_reply) - len(right.last_reply)
        left.record_reward("lead", lead)
        right.record_reward("lead", -lead)
