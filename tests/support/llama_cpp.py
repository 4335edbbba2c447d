"""llama.cpp as an oracle. Its programs must be on the PATH, as .ci/run puts them."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

#: With these, llama.cpp computes in float32 throughout.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def program(name):
    """Return the path of one of llama.cpp's programs. Without it a test is skipped, unless CI has promised it."""
    if path := shutil.which(name):
        return path
    message = f"{name} is not on the PATH. Install llama.cpp, for instance from conda-forge."
    return pytest.fail(message) if os.environ.get("BENDAY_TEST_LLAMA_CPP") else pytest.skip(message)


def quantize(source, target, type):
    subprocess.run([program("llama-quantize"), source, target, type, "1"], check=True, capture_output=True)


class Server:
    """A client of a llama-server on this machine."""

    def __init__(self, port):
        self._port = port

    def post(self, route, **request):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        try:
            connection.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read().decode())
            return json.loads(response.read().decode(errors="replace"))
        finally:
            connection.close()

    def ids_of(self, text):
        """Return the tokens of a prompt, with any start token that llama.cpp adds."""
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def chat_ids(self, messages):
        return self.ids_of(self.post("/apply-template", messages=messages)["prompt"])

    def greedy(self, ids, count, among):
        """Return the greedy tokens after `ids`, and their log-probabilities. Only the tokens `among` are chosen."""
        bias = [[token, 100] for token in among]
        request = {"n_predict": count, "temperature": 0, "n_probs": 1, "logit_bias": bias, "cache_prompt": False}
        steps = self.post("/completion", prompt=ids, **request)["completion_probabilities"]
        return [step["id"] for step in steps], [step["top_logprobs"][0]["logprob"] for step in steps]

    def answer(self, messages, max_tokens=60):
        """Return the greedy answer to a conversation, and why it ended."""
        (choice,) = self.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=max_tokens)[
            "choices"
        ]
        return choice["message"]["content"], choice["finish_reason"]


@contextmanager
def serving(path, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = ["--model", path, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--parallel", 1]
    arguments += ["--ctx-size", 512, "--no-warmup", "--offline", "--fit", "off", *EXACT, *options]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([program("llama-server"), *map(str, arguments)], stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    pytest.fail(f"llama-server has ended:\n{log.read().decode(errors='replace')[-3000:]}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_ready(server):
    try:
        server.ids_of("")
    except ConnectionError:
        return False
    return True
