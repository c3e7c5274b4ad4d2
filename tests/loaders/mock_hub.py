"""As much of the Hugging Face Hub as a download needs, on loopback. It holds one repository, Org/Name."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

COMMIT = "c" * 40
LARGEST_RESPONSE = 50 * 10**9  # the Hub's CDN answers 400 to a request for more


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.served = {}  # name -> what is sent in place of the listed contents
        self.fetches = []  # (name, first byte)
        self.requests = 0
        self.branches = {}  # name -> files; one of them, once asked for, replaces `files`
        self.token = None  # if set, the repository is private
        self.refusals = {}  # part of a path -> (status, headers) for each of its next requests
        self.cuts = {}  # name -> the bytes after which each of its next responses breaks off
        self.may_hang_up = threading.Event()  # while clear, a response that breaks off stalls instead
        self.may_hang_up.set()
        self.sizes = {}  # name -> the size that is listed in place of the true one
        self.ranges = []  # each Range header
        self.ignores_ranges = False
        self.page_size = 1000

    def listing(self):
        for name, data in self.files.items():
            blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            size = self.sizes.get(name, len(data))
            entry = {"type": "file", "path": name, "size": size, "oid": blob_id}
            if not name.endswith(".json"):
                entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": size, "pointerSize": 130}
            yield entry
        yield {"type": "directory", "path": "onnx", "size": 0, "oid": "d" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        repository, _, branch = path.partition("/revision/")
        if refusals := next((left for part, left in hub.refusals.items() if part in path and left), None):
            status, headers = refusals.pop(0)
            self.reply(status, b"{}", headers)
        elif hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif branch and branch not in (*hub.branches, "main"):
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif repository == "/api/models/Org/Name":
            hub.files = hub.branches.get(branch, hub.files)
            self.reply(200, json.dumps({"id": "Org/Name", "sha": COMMIT}).encode())
        elif path == f"/api/models/Org/Name/tree/{COMMIT}":
            self.send_listing(path)
        elif (name := path.removeprefix(f"/Org/Name/resolve/{COMMIT}/")) in hub.files:
            self.send_file(name)
        else:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    def send_listing(self, path):
        hub, query = self.server, parse_qs(urlsplit(self.path).query)
        entries = [entry for entry in hub.listing() if "recursive" in query or "/" not in entry["path"]]
        start = int(query.get("cursor", [0])[0])
        end = start + hub.page_size
        rest = urlencode(query | {"cursor": end}, doseq=True)
        link = {"Link": f'<{hub.url}{path}?{rest}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), link)

    def send_file(self, name):
        hub, asked = self.server, self.headers.get("Range")
        data, is_partial = hub.served.get(name, hub.files[name]), asked and not hub.ignores_ranges
        first, last = asked.removeprefix("bytes=").split("-") if is_partial else (0, "")
        start, end = int(first), int(last) + 1 if last else hub.sizes.get(name, len(data))
        hub.fetches.append((name, start))
        hub.ranges.append(asked)
        status, body = 206 if is_partial else 200, data[start:end]
        if end - start > LARGEST_RESPONSE:
            self.reply(400, b"")
        elif hub.cuts.get(name):
            self.reply(status, body[: hub.cuts[name].pop(0)], {"Content-Length": len(body)})
            hub.may_hang_up.wait(60)
        else:
            self.reply(status, body)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
