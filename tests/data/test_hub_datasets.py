"""hf://datasets/ addresses, with the hub's real client and a server on loopback that answers as the hub does."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c0ffee00" * 5
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: first/train-*}
  - {split: test, path: first/test-*}
- config_name: other
  data_files: second/*.csv
---
"""
DATASETS = {
    "owner/plain": ["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv", "data/test-00000-of-00001.csv"],
    "owner/subsets": ["README.md", ".gitattributes", "first/train-0.csv", "first/test-0.csv", "second/all.csv"],
}
#: It prints the one cell of each file that an address stands for, which is the file's name, or the error.
CLIENT = """
import json, sys
import benday as bd
from benday.data.finding.finder import find_source
from benday.data.tables.formats import ReadOptions

def read(address):
    try:
        return list(find_source(address, "train", False, []).table(ReadOptions([], None, [], False)).columns[0])
    except bd.InputError as error:
        return str(error)

print(json.dumps({address: read("hf://datasets/" + address) for address in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        info = re.fullmatch(r"/api/datasets/(\w+/\w+)/revision/(.+)", path)
        file = re.fullmatch(rf"/datasets/(\w+/\w+)/resolve/{COMMIT}/(.+)", path)
        if info and info[1] in DATASETS and info[2] in ("main", "refs/convert/parquet"):
            siblings = [{"rfilename": name} for name in DATASETS[info[1]]]
            self.answer(200, json.dumps({"id": info[1], "sha": COMMIT, "siblings": siblings}).encode())
        elif file and file[2] in DATASETS.get(file[1], ()):
            self.server.fetched.add(file[2])
            content = (CARD if file[2] == "README.md" else f"text\n{file[2]}\n").encode()
            self.answer(200, content, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})
        elif "gated" in path:
            self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(hub, folder, addresses, **settings):
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
    settings |= {"HF_HOME": str(folder / "hub"), "BENDAY_CACHE_DIR": str(folder / "cache")}
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return json.loads(subprocess.check_output([sys.executable, "-c", CLIENT, *addresses], env=own | settings))


def test_only_the_files_of_the_chosen_split_are_fetched_and_then_they_work_offline(hub, tmp_path):
    shards = DATASETS["owner/plain"][:2]
    expected = {
        "owner/plain": shards,
        "owner/plain@refs/convert/parquet/data": shards,
        "owner/plain/data/train-*": shards,
        "owner/plain/data/train-00001-of-00002.csv": shards[1:],
        "owner/subsets/main": ["first/train-0.csv"],
        "owner/subsets/main/test": ["first/test-0.csv"],
        "owner/subsets/other": ["second/all.csv"],
    }
    refused = {
        "owner/subsets": "Choose one, as in hf://datasets/owner/subsets/main",
        "owner/plain/dada": "no file, folder, subset or split 'dada'",
        "owner/absent": "Check the name",
        "owner/gated": "Accept its terms",
        "owner/plain/../other": "no data set's address",
    }
    found = read(hub, tmp_path, [*expected, *refused])
    assert {address: found[address] for address in expected} == expected
    assert {address: part if part in found[address] else found[address] for address, part in refused.items()} == refused
    assert "data/test-00000-of-00001.csv" not in hub.fetched

    offline = read(hub, tmp_path, [*expected, "owner/plain/data/test"], HF_HUB_OFFLINE="1")
    assert "cannot be fetched" in offline.pop("owner/plain/data/test")
    assert offline == expected
