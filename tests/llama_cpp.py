"""A real llama.cpp server on loopback."""

import subprocess
import time
from contextlib import contextmanager

from transformers import AutoModelForCausalLM

from ratoon.export.gguf_file import Vocabulary, write_gguf
from ratoon.tokens import Renderer
from tests.models import make_model
from tests.tools import answers, free_port, program


def llama_server(folder, *flags):
    """Serves a model with one token a byte. Only a grammar makes it write anything readable."""
    source = make_model(folder / "tiny", "llama")
    model = AutoModelForCausalLM.from_pretrained(source, max_position_embeddings=65536)
    vocabulary = Vocabulary(Renderer.load(source))
    write_gguf(model, vocabulary, folder / "tiny.gguf", "float32")
    return serving(folder / "tiny.gguf", *flags)


@contextmanager
def serving(model, *flags):
    """Yields the address of a server of this GGUF file."""
    log = model.with_suffix(".log")
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    server = program("llama-server", "llama.cpp")
    command = [server, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, *flags]
    with (
        log.open("w") as output,
        subprocess.Popen([*map(str, command)], stdout=output, stderr=output) as process,
    ):
        try:
            while not answers(f"{address}/health"):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield address
        finally:
            process.kill()
