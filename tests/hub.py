"""A small Hugging Face hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants

from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import corpora
from tests import huggingface as hf

TOKEN, COMMIT = "hf_theRightOne", "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Every repository is gated, and holds the files under `server.folder`."""

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        root = self.server.folder
        self.server.requests.append(path)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif match := re.search(r"/resolve/\w+/(.+)", path):
            self.send_file(root / match[1])
        elif match := re.search(r"/tree/\w+/?(.*)", path):
            folder = root / match[1]
            found = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.glob("*")
            self.send_json([self.entry(file) for file in found])
        elif "/paths-info/" in path:
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            files = [root / name for name in urllib.parse.parse_qs(body)["paths"]]
            self.send_json([self.entry(file) for file in files if file.exists()])
        else:
            self.send_json({"id": "us/corpus", "sha": COMMIT, "siblings": []})

    do_HEAD = do_POST = do_GET

    def entry(self, file):
        kind, name = "file" if file.is_file() else "directory", file.relative_to(self.server.folder)
        return {"type": kind, "path": str(name), "size": file.stat().st_size, "oid": COMMIT}

    def send_file(self, file):
        if not file.is_file():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest()}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(part[1]) : int(part[2]) + 1], headers)
        self.answer(200, content, headers)

    def send_json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(content), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yields the server. It has a `url`, and the paths of all `requests` so far."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = folder, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def variables(server, home):
    """Those that make the server a new process's only hub."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_UPDATE_DOWNLOAD_COUNTS": 0}
    return {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_HUB_OFFLINE": 0, **quiet}


@contextlib.contextmanager
def in_this_process(folder, cache, patch):
    """Yields the server, as this process's hub. Its client has already read the variables."""
    with serving(folder) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("HF_TOKEN", TOKEN)
        yield server


def write_tokenizers(folder):
    """A model's folder, with a tokenizer of each kind where the hub's models have them."""
    pieces = corpora.write_sentencepiece(folder / "tokenizer.model", **corpora.AS_LLAMA)
    config = TokenizerConfig("sentencepiece", str(pieces), chat_template=hf.SHORT)
    for name, content in tokenizer_files(Tokenizer(config)).items():
        (folder / name).write_bytes(content)
    (folder / "original").mkdir()
    corpora.write_tiktoken(folder / "original/tokenizer.model", ["at", " c", " cat"])
    return folder
