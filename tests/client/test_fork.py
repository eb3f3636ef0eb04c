"""A `Client` and a `Decider` in a process that was forked from the one that made them."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# A fork that hangs is ended by its alarm. The children leave as a program does, so that their exit handlers run.
PRELUDE = """
import os, signal, sys
import sayso

QUESTIONS = {"q": sayso.Noul(instructions="Wet?")}

def in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(program, argument):
    command = [sys.executable, "-u", "-W", "ignore:This process", "-c", PRELUDE + program, str(argument)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


class NamesTheConnection(BaseHTTPRequestHandler):
    """Its answers have the client's port in the place of the model's name."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        reply = {"model": str(self.client_address[1]), "usage": {"input_tokens": 1, "output_tokens": 1}}
        body = json.dumps(reply | {"answers": {"q": {"type": "noul", "noul": 0.5}}}).encode()
        self.send_response(200)
        for name in ("x-sayso-computed-tokens", "x-sayso-cached-tokens", "x-typesafe-request-id"):
            self.send_header(name, "1")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), NamesTheConnection) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_client_makes_its_own_connection_in_a_fork_and_leaves_the_parents_alone(url):
    program = """
client = sayso.Client(sys.argv[1], deadline_seconds=20)

def ask():
    print(client.decide("A box.", QUESTIONS).model)

ask()
in_a_fork(lambda: (ask(), in_a_fork(ask), ask()))
in_a_fork(client.close)
in_a_fork(lambda: None)
ask()
"""
    done = run(program, url)
    parent, child, grandchild, child_again, parent_again = done.stdout.split()
    assert (parent, child) == (parent_again, child_again) and len({parent, child, grandchild}) == 3
    assert not done.stderr


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
def test_a_decider_raises_in_a_fork_and_goes_on_answering_in_the_parent(llama, engine):
    program = f"""
decider = sayso.Decider(sys.argv[1], engine={engine!r})

def ask():
    try:
        print("Outcome:", list(decider.decide("A box.", QUESTIONS).answers))
    except sayso.SaysoError as error:
        print("Outcome:", error)

in_a_fork(ask)
in_a_fork(decider.close)
ask()
"""
    refused, answered = (line for line in run(program, llama).stdout.splitlines() if line.startswith("Outcome:"))
    assert "forked" in refused and "spawn" in refused and answered == "Outcome: ['q']"
