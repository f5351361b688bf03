"""A run resumes only on the problems that it began with, and some of those are generated."""

import hashlib

from ratoon.integrations.elizaos.should_respond import PromptTemplate, ShouldRespondTask


def test_the_should_respond_cases_are_those_that_stored_runs_began_with():
    """Those of --no-view, which a saved config without that setting stands for."""
    task = ShouldRespondTask(template=PromptTemplate())
    chats = [p.demonstration for split in ("train", "test") for p in task.problems(split)]
    text = "".join(message["content"] for chat in chats for message in chat.messages)

    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "6425c58e140a867e"
