"""The task ``should-respond``: whether an agent in a chat should answer, keep quiet or stop."""

from ratoon.tasks.should_respond.prompt import PromptTemplate
from ratoon.tasks.should_respond.reward import score_decision
from ratoon.tasks.should_respond.task import ShouldRespondTask

__all__ = ["PromptTemplate", "ShouldRespondTask", "score_decision"]
