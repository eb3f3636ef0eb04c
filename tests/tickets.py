"""Sample rows, the commands in this process, and a System One server that is not Sayso and can be made to fail."""

import json
import random
import shlex
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from typer.testing import CliRunner

from sayso_cli import app
from tests.commands import SAYSO

TEAMS = ["billing", "shipping", "other"]
TEAM = {"type": "choice", "instructions": "Who handles this?", "criteria": dict.fromkeys(TEAMS)}
ROWS = [(f"ticket {index} for {TEAMS[index % 3]}", TEAMS[index % 3]) for index in range(60)]


def write_sample(folder):
    (folder / "rows.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS))
    (folder / "team.json").write_text(json.dumps(TEAM))


def invoke(line, stream="stdout"):
    """Returns the command's output, or raises its error."""
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return getattr(result, stream)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def leaning(state, options):
    """Mostly to the option that the state names."""
    draw = random.Random(str(state))
    weights = [draw.random() + 0.7 * (option in str(state)) for option in options]
    return [weight / sum(weights) for weight in weights]


class Answering(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.states, self.probabilities = "other", [], leaning
        # From a state to a status, or None to answer. It may also wait.
        self.fault = lambda state: None
        # So many requests from now get a 502, whatever they ask.
        self.outage = 0

    def answer(self, state, question):
        if question["type"] == "noul":
            return {"type": "noul", "noul": self.probabilities(state, ["no", "yes"])[1]}
        options = list(question["criteria"])
        options = list(map(str, range(len(options)))) if question["type"] == "score" else options
        return {"type": "choice", "probabilities": dict(zip(options, self.probabilities(state, options), strict=False))}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/systemone":
            return self.reply(404, {})
        state, questions, server = request["state"], request["questions"], self.server
        if server.outage:
            server.outage -= 1
            return self.reply(502, {})
        if "probe" not in questions:
            server.states.append(state)
            if status := server.fault(state):
                return self.reply(status, {"detail": {"error_type": "refused", "message": "<b>Not this one.</b>"}})
        answers = {name: server.answer(state, question) for name, question in questions.items()}
        return self.reply(200, {"model": server.model, "answers": answers})

    def reply(self, status, body):
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def answering():
    with Answering() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()


def saved_rows(store):
    """Counts the answers that a running command has saved. The file is locked, so this reads it without asking."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{store}?immutable=1", uri=True)) as database:
        [[count]] = database.execute("SELECT count(*) FROM answers")
        # Until the journal's header is cleared, a kill would roll these rows back.
        with suppress(FileNotFoundError), Path(f"{store}-journal").open("rb") as journal:
            return 0 if any(journal.read(8)) else count
        return count
    return 0


def kill_midway(line, server, at, is_saved, slow=3):
    """Runs the command, holds the rows for which `at` is true, and kills it once `is_saved()`."""
    released = threading.Event()

    def hold(state):
        number = int(state.split()[1])
        # A job saves its rows once a second.
        time.sleep(1.2 * (number == slow))
        if at(number):
            released.wait()

    server.fault = hold
    with subprocess.Popen([*SAYSO, *shlex.split(line)], stderr=subprocess.DEVNULL) as process:
        try:
            while not is_saved():
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
            released.set()
    server.fault = lambda state: None
