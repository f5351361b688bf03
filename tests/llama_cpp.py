"""A real llama.cpp server on loopback, with a tiny model of random weights."""

import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH = 32


def write_model(path):
    """One layer, and one token a byte. Only a grammar makes it write anything readable."""
    markers = ["<unk>", "<|im_start|>", "<|im_end|>"]
    tokens = [*markers, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(65536)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([*[kinds.CONTROL] * len(markers), kinds.NORMAL, *[kinds.BYTE] * 256])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(CHATML)

    draw = np.random.default_rng(0)
    layer = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    rows = {"token_embd": len(tokens), "output": len(tokens)}
    for name, count in (rows | {f"blk.0.{name}": WIDTH for name in layer}).items():
        writer.add_tensor(f"{name}.weight", draw.normal(0, 0.3, (count, WIDTH)).astype("float32"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(folder, *flags):
    """Yields the server's address."""
    model, log = folder / "tiny.gguf", folder / "llama.log"
    write_model(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, *flags]
    with (
        log.open("w") as output,
        subprocess.Popen([*map(str, command)], stdout=output, stderr=output) as server,
    ):
        try:
            while not _healthy(address):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield address
        finally:
            server.kill()


def _healthy(address):
    with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=5):
        return True
    return False
