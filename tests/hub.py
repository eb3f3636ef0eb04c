"""A model hub on loopback, with as much of its API as downloads use."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self):
        self.commits = {}
        self.main = {}
        self.downloads = []
        self.url = None
        # By a part of a GET's path, the statuses that come before its real answer.
        self.failures = {}
        self.seconds_to_fail = 0

    def publish(self, name, commit, folder):
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.commits[name, commit] = files
        self.main[name] = commit

    def respond(self, method, path):
        for part, statuses in self.failures.items():
            if method == "GET" and part in path and statuses:
                time.sleep(self.seconds_to_fail)
                return statuses.pop(0), {}, b""
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?", path)
        name, kind, revision, file = route.groups() if route else [None] * 4
        if name not in self.main:
            return 404, {"x-error-code": "RepoNotFound"}, b""
        commit = self.main[name] if revision in (None, "main") else revision
        if (files := self.commits.get((name, commit))) is None:
            return 404, {"x-error-code": "RevisionNotFound"}, b""
        oids = {key: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() for key, data in files.items()}
        if kind == "resolve":
            if file not in files:
                return 404, {"x-error-code": "EntryNotFound", "x-repo-commit": commit}, b""
            if method == "GET":
                self.downloads.append((name, file))
            return 200, {"x-repo-commit": commit, "etag": f'"{oids[file]}"'}, files[file]
        if kind == "tree":
            body = [{"type": "file", "path": key, "size": len(files[key]), "oid": oids[key]} for key in files]
        else:
            body = {"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        return 200, {"content-type": "application/json"}, json.dumps(body).encode()


@contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.respond(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
