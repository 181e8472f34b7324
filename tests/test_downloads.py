"""Downloads that are cut short, from a stand-in for the Hub on this machine."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_fuzzing import SMALL
from tiny_models import save_model, save_tokenizer

COMMIT = 40 * "a"
# `gemel generate`, as far as having every file. It prints a digest of each.
FETCH = """
import hashlib, sys
from gemel.models import cli
from gemel.models.files.checkpoint import Checkpoint
from gemel.models.files.folder import Folder

def fetch(model, **_):
    Checkpoint(folder := Folder.locate(model))
    for path in sorted(folder.path.iterdir()):
        print(path.name, hashlib.sha256(folder.file(path.name).read_bytes()).hexdigest())
    sys.exit()

cli.commands.LLM = fetch
cli.main()
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, name = self.server.files, self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            body = files[name]
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "owner/name", "sha": COMMIT}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET" and name == self.server.stalls:
            self.wfile.write(body[: len(body) // 2])
            self.server.is_halfway.set()
            self.server.is_over.wait()
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = save_tokenizer(save_model(tmp_path_factory.mktemp("llama"), **SMALL))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@pytest.fixture
def hub(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.is_halfway, server.is_over = files, threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "number"),
    [("model.safetensors", signal.SIGINT), ("model.safetensors", signal.SIGTERM), ("tokenizer.json", signal.SIGKILL)],
)
def test_an_interrupted_download_leaves_no_half_file_and_is_made_again(hub, files, tmp_path, name, number):
    def start(**settings):
        settings |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        # A suite that runs in the background would pass on that Ctrl-C is ignored.
        code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){FETCH}"
        command = [sys.executable, "-c", code, "generate", "owner/name", "a"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=inherited | settings, text=True, **pipes)

    hub.stalls = name
    with start() as process:
        is_halfway = hub.is_halfway.wait(60)
        time.sleep(0.1)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1] and is_halfway and process.returncode
    assert all(path.read_bytes() == files[path.name] for path in tmp_path.glob("hub/*/snapshots/*/*"))
    if number != signal.SIGKILL:
        assert {path.read_bytes() for path in tmp_path.glob("hub/*/blobs/*")} < {*files.values()}

    with start(HF_HUB_OFFLINE="1") as process:
        error = process.communicate()[1].splitlines()[-1]
        assert error.startswith("error: ") and name in error
    hub.stalls = None
    with start() as process:
        out, err = process.communicate()
        assert out == "".join(f"{name} {hashlib.sha256(data).hexdigest()}\n" for name, data in files.items()), err
