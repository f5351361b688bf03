"""vLLM's documented routes, over the torch backend: fake_vllm.py serve MODEL --port N ...

It refuses an adapter's name twice. With DIE_AFTER, it exits at that adapter.
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Request, Sampling


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        assert self.path == "/v1/models"
        self.send(json.dumps({"data": [{"id": name} for name in (flags.model, *adapters)]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send(getattr(self, self.path.removeprefix("/v1/"))(**body))

    def load_lora_adapter(self, lora_name, lora_path):
        assert lora_name not in seen
        seen.append(lora_name)
        if len(seen) == int(os.environ.get("DIE_AFTER", 0)):
            print("CUDA out of memory", flush=True)
            os._exit(3)
        settings = TorchSettings(model=flags.model, adapter=Path(lora_path), tuning="none")
        adapters[lora_name] = TorchBackend(settings)
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def unload_lora_adapter(self, lora_name):
        del adapters[lora_name]
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def completions(self, model, prompt, seed, max_tokens, temperature, top_p, **more):
        stop_tokens = tuple(more.pop("stop_token_ids"))
        plain = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
        assert more == {"logprobs": 0, "return_token_ids": True, **plain}
        sampling = Sampling(max_tokens, temperature, top_p, stop_tokens=stop_tokens)
        (drawn,) = adapters[model].sample([Request(tuple(prompt), seed)], sampling)
        choice = {"token_ids": drawn.tokens, "logprobs": {"token_logprobs": drawn.logprobs}}
        return json.dumps({"choices": [choice]})

    def send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("serve", "model", "--host", "--port"):
        parser.add_argument(name)
    flags, others = parser.parse_known_args()
    assert "--enable-lora" in others
    assert os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    assert "VLLM_PORT" not in os.environ
    adapters, seen = {}, []
    HTTPServer.request_queue_size = 128
    HTTPServer((flags.host, int(flags.port)), Routes).serve_forever()
