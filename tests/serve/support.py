"""A model that says what a test tells it to, and what the tests of the server share."""

import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ratoon.backends.model import ModelSetup
from ratoon.core.backend import Completion
from ratoon.store.store import Store
from tests.models import make_tokenizer
from tests.serving import serving

CHAT = "/v1/chat/completions"
TOKENIZER = make_tokenizer()
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
        },
    },
}


def said(text):
    return [{"role": "user", "content": text}]


def ask(served, text="Hi", **options):
    return served.client.chat.completions.create(
        **{"model": "default", "messages": said(text), **options}
    )


def text_of(completion):
    return completion.choices[0].message.content


def stream(served, text="Hi", **options):
    """The pieces of content, and the completion that the client makes of the chunks."""
    options = {"model": "default", "messages": said(text), **options}
    with served.client.chat.completions.stream(**options) as events:
        pieces = [event.delta for event in events if event.type == "content.delta"]
        return pieces, events.current_completion_snapshot


def captured(database_url):
    with Store(database_url) as store:
        return {logged.id: logged.trajectory for logged in store.read()}


class Parrot:
    """A live sampler that repeats the last user turn. It stalls at ``…`` and fails at ``†``."""

    context_length = 1024

    def __init__(self):
        self.versions, self.prompts, self.answers = set(), [], {}
        self.go_on = threading.Event()

    def load(self, version, adapter):
        self.versions.add(version)

    def unload(self, version):
        self.versions.remove(version)

    def begin(self, request, sampling, version, listener):
        assert version in self.versions
        self.prompts.append(prompt := TOKENIZER.decode(request.prompt))
        text = prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        self.answers[listener] = [*text, "<|im_end|>"], []

    def cancel(self, listener):
        self.answers.pop(listener, None)

    def step(self):
        for listener, (letters, tokens) in list(self.answers.items()):
            if letters[0] == "†":
                del self.answers[listener]
                listener.on_end(MemoryError("out of memory at /secret/place"))
            elif letters[0] != "…" or self.go_on.wait(0.002):
                for token in TOKENIZER.encode(letters.pop(0)):
                    tokens.append(token)
                    listener.on_token(token)
                if not letters:
                    del self.answers[listener]
                    listener.on_end(Completion(tuple(tokens), (0.0,) * len(tokens), False))


@contextmanager
def parroting(model, **settings):
    """A server, and the parrot that stands in for its weights."""
    parrot = Parrot()
    with ExitStack() as stack:
        with patch.object(ModelSetup, "live", lambda _: parrot):
            served = stack.enter_context(serving(model=model, **settings))
        stack.callback(parrot.go_on.set)
        yield served, parrot
