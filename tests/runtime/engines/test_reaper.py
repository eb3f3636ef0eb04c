import subprocess
import sys

import psutil

from tests.commands import alive
from tests.helm.chart import eventually


def test_an_engines_processes_end_when_their_replica_is_killed():
    program = """
import psutil, time
from sayso.runtime.engines.vllm.reaper import Reaper
reaper = Reaper([psutil.Popen(["sleep", "600"])])
print(flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as replica:
        replica.stdout.readline()
        children = psutil.Process(replica.pid).children()
        replica.kill()
    assert len(children) == 2
    eventually(lambda: not alive(children), lambda: alive(children))


def test_closing_does_not_wait_for_a_fork_of_the_replica():
    program = """
import os, signal
from sayso.runtime.engines.vllm.reaper import Reaper
reaper, (reading, writing) = Reaper([]), os.pipe()
if not os.fork():
    # The fork lives as long as its parent.
    os.close(writing)
    os.read(reading, 1)
    os._exit(0)
signal.alarm(30)
reaper.close()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
