"""`sayso bench` against a server that is not Sayso."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sayso_cli.bench import bench


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.send_response(self.server.status(len(self.server.bodies)))
        self.end_headers()
        self.wfile.write(json.dumps({"answers": body["questions"]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.status = f"127.0.0.1:{server.server_port}", [], lambda _: 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_table_keeps_its_words_whole_in_80_columns(server, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    bench(server.url, requests=4, warm_up=0)
    output, errors = capsys.readouterr()
    assert {"questions/s", "errors", "replicas", "imbalance"} <= set(output.split())
    assert re.search(r"^4 at a time +[\d,.]+ ", output, re.MULTILINE), output
    assert "Warming up" not in errors


def test_a_server_that_is_busy_at_first_is_measured(server, capsys):
    server.status = lambda count: 529 if count == 1 else 200
    bench(server.url, requests=3, warm_up=0, as_json=True)
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["requests"], run["errors"]) == (3, {})


def test_ctrl_c_prints_the_runs_that_had_ended(server, capsys):
    def status(count):
        # One request learns the lengths, and the first run has five.
        if count == 7:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 200

    server.status = status
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        bench(server.url, requests=5, concurrency=1, warm_up=0, max_p99_ms=1000, as_json=True)
    signal.signal(signal.SIGINT, previous)
    printed = json.loads(capsys.readouterr().out)
    assert ([run["requests"] for run in printed["runs"]], printed["highest_rate"]) == ([5], None)


def test_max_words_alone_gives_short_states(server):
    bench(server.url, requests=4, warm_up=0, max_words=30)
    assert [3 <= len(body["state"].split()) <= 30 for body in server.bodies[1:]] == [True] * 4


def test_rubric_says_that_it_ignores_the_lengths(server, capsys):
    bench(server.url, "rubric", requests=1, warm_up=0, max_words=30)
    assert "ignores --questions" in capsys.readouterr().err
