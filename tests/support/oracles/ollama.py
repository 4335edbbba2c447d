"""Checks that Ollama, given a Modelfile, prompts tiny models as Benday does and gets the same greedy answers.

Run it with `ollama` on the PATH and `tests` on PYTHONPATH. It starts a server of its own, with an empty model folder.
"""

import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import benday as bd
from benday.data.chat.template import ChatTemplate
from benday.data.processors.tokenizer import Tokenizer
from support.decoders import SAMPLE, TURNS, edit_json, write_decoder
from support.llama_cpp import Server

STARTING = "{{ bos_token }}" + TURNS
QUOTING = """{{ 'Say \"\"\" or {' ~ '{ .Prompt }' ~ '} \\\\n' }}""" + TURNS
CASES = [
    ("llama", "llama-bpe", STARTING),
    ("llama", "smollm", QUOTING),
    ("mistral", "first", STARTING),
    ("mistral", "legacy", TURNS),
    ("qwen2", "qwen2", TURNS),
    ("qwen3", "qwen2", TURNS),
    ("gemma3_text", "never", STARTING),
    ("gpt2", "gpt-2", TURNS),
]
ROLES = ("system", "user", "assistant", "user")
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(ROLES, ("Be {{ .Prompt }}.", SAMPLE.strip(), "Yes.", "And 67?"), strict=True)
]


def check(server, name, model_type, tokenizer, template):
    # Ollama's sliding window is one token wider than llama.cpp's, which only a tiny window would show.
    write_decoder(name, model_type, tokenizer, template, **({"sliding_window": 400} if "gemma" in model_type else {}))
    edit_json(f"{name}/config.json", eos_token_id=[2, 4])
    bd.export(name, f"{name}.gguf", dtype="float32")
    subprocess.run(["ollama", "create", name, "-f", f"{name}.Modelfile"], check=True, capture_output=True)
    text = ChatTemplate(template, {"bos_token": "<s>"}).render(CHAT, awaits_answer=True)
    (ids,) = Tokenizer(Path(name, "tokenizer.json").read_text(encoding="utf-8")).ids_of([text])
    request = {"model": name, "messages": CHAT, "stream": False}
    request["options"] = {"temperature": 0, "num_predict": 6, "num_thread": 1}
    rendered = server.post("/api/chat", _debug_render_only=True, **request)["_debug_info"]["rendered_template"]
    answer = server.post("/api/chat", keep_alive=0, **request)
    (expected,) = bd.generate(name, [CHAT], max_new_tokens=6, threads=1)

    def legible(text):  # a random model writes parts of characters, which each program shows in its own way
        return re.sub(r"\[PAD\d+\]|[^A-Za-z0-9]", "", text)

    results = {
        "text": rendered == text.removeprefix("<s>"),
        "token count": answer["prompt_eval_count"] == len(ids),
        "answer": legible(answer["message"]["content"]) == legible(expected),
    }
    print(model_type, tokenizer, results, ascii(answer["message"]["content"]), ascii(expected))
    return all(results.values())


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with subprocess.Popen(
            ["ollama", "serve"], env=os.environ | {"HOME": folder}, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            try:
                while subprocess.run(["ollama", "list"], capture_output=True).returncode and process.poll() is None:
                    time.sleep(0.2)
                passed = [check(Server(port), f"model{number}", *case) for number, case in enumerate(CASES)]
            finally:
                process.terminate()
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
