"""A server on loopback that stands before an engine's, keeps what passes, and can spoil the replies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Relay(ThreadingHTTPServer):
    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.client = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        # Each completion's request and reply, and a function of the two that changes the reply in place.
        self.completions = []
        self.spoil = None


class Handler(BaseHTTPRequestHandler):
    def forward(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {
            name: value for name, value in self.headers.items() if name.lower() in ("content-type", "authorization")
        }
        response = relay.client.request(self.command, relay.target + self.path, content=body, headers=headers)
        content = response.content
        if "completion" in self.path and response.is_success:
            request, reply = json.loads(body), response.json()
            relay.completions.append((request, response.json()))
            if relay.spoil:
                relay.spoil(request, reply)
                content = json.dumps(reply).encode()
        self.send_response(response.status_code)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = forward

    def log_message(self, *_):
        pass


@contextmanager
def relaying(target):
    with Relay(target) as relay, relay.client:
        threading.Thread(target=relay.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield relay
        finally:
            relay.shutdown()
