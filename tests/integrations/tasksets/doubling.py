"""A verifiers taskset with a tool, which its guard lets only small numbers reach."""

import verifiers.v1 as vf

__all__ = ["DoublingTaskset"]


class Arithmetic(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def double(self, number: int) -> str:
        """Double a number."""
        return str(2 * number)


class DoublingTask(vf.Task[vf.TaskData]):
    @vf.intercept
    def guard(self, request: vf.Request) -> vf.Request | None:
        *earlier, last = request.messages
        if last.role == "tool" and "1000" in earlier[-1].tool_calls[0].arguments:
            refusal = last.model_copy(update={"content": "Too large."})
            return request.model_copy(update={"messages": [*earlier, refusal]})
        return None

    @vf.reward
    async def calls(self, trace):
        return float(len(trace.tool_messages))


class DoublingTaskset(vf.Taskset[DoublingTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Arithmetic(vf.SharedToolsetConfig())]

    def load(self):
        return [DoublingTask(vf.TaskData(prompt=f"Double {number}.")) for number in range(20)]


if __name__ == "__main__":
    Arithmetic.run()
