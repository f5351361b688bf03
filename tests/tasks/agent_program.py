"""An agent for --agent, which does as the code in its problem's row says."""

import json
import os
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path


def ask(content="Q"):
    _, _, address, path = os.environ["OPENAI_BASE_URL"].split("/")
    key = os.environ["OPENAI_API_KEY"]
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    body = json.dumps({"messages": [{"role": "user", "content": content}]})
    connection = HTTPConnection(address)
    connection.request("POST", f"/{path}/chat/completions", body, headers)
    return json.load(connection.getresponse())


def start_a_family(file, leaves_group=False):
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 60"], start_new_session=leaves_group)
    Path(file).write_text(f"{os.getpid()} {child.pid}")


def hang():
    time.sleep(60)


problem = json.load(sys.stdin)
exec(problem["row"]["code"])
