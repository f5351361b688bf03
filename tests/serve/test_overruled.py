"""A gate leaves a call to the large model while a person's verdict stands against its answer."""

import asyncio
from functools import partial
from types import SimpleNamespace

from ratoon.formats.chat_completions import Choice
from ratoon.serve.calls import Call
from ratoon.serve.kinds import Overruled, Ready, Specialist, _overruled_views
from ratoon.store.captures import Capture
from ratoon.store.store import Store


def test_a_bad_mark_holds_until_it_is_undone(tmp_path):
    messages, name = [{"role": "user", "content": "Hello"}], "default:gate"
    kind = SimpleNamespace(
        view=lambda request: request.messages[-1]["content"], write=lambda _, text: Choice(text)
    )
    with Store(f"sqlite:///{tmp_path / 'store.sqlite'}") as store:
        views = partial(_overruled_views, store.corrections, name, kind)
        model = Ready(name, Choice("IGNORE"), {})
        gate = Specialist(name, kind, model, Overruled(store.corrections, views))

        def answers():
            return bool(asyncio.run(gate.answer(Call({"messages": messages}))))

        assert answers()
        store.captures.add(Capture(id="a", name=name, messages=messages, reply="IGNORE"))
        store.corrections.add("a", "bad")
        assert not answers()
        store.corrections.undo("a")
        assert answers()
    assert not gate.failed
