"""An endless verifiers taskset of two turns, whose arguments switch on what the tests need."""

from itertools import count

import verifiers.v1 as vf

__all__ = ["QuizEnv", "QuizTaskset"]


class QuizData(vf.TaskData):
    number: int


class QuizTask(vf.Task[QuizData]):
    @vf.reward(weight=2)
    async def right(self, trace):
        if trace.last_reply == "boom":
            raise ValueError("cannot score that")
        return float(trace.last_reply == str(self.data.number))

    @vf.reward(weight=0.5)
    async def checksum(self, trace):
        return sum(trace.last_reply.encode()) % 10 / 10

    @vf.metric
    async def turns(self, trace):
        return trace.num_turns


class RunningTask(QuizTask):
    @vf.reward
    async def ran(self, runtime):
        return float((await runtime.run(["true"], {})).exit_code == 0)


class QuizConfig(vf.TasksetConfig):
    first: int = 0
    runs_programs: bool = False


class QuizTaskset(vf.Taskset[QuizTask, QuizConfig]):
    INFINITE = True

    def load(self):
        kind = RunningTask if self.config.runs_programs else QuizTask
        for index in count():
            number = self.config.first + index // 2  # each prompt comes twice, under two names
            prompt = f"Keep {number} in mind."
            yield kind(QuizData(name=f"#{index}", system_prompt="Hi", prompt=prompt, number=number))


class QuizEnv(vf.SingleAgentEnv):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Which was it?")
