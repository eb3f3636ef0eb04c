"""Starts a cluster on this machine, asks it about ticket.json, prints the answers and stops."""

import json
import socket
import subprocess
import sys
from pathlib import Path

# A trained NLI classifier of 142 MB.
MODEL = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
SAYSO = Path(sys.executable).with_name("sayso")
TICKET = Path(__file__).with_name("ticket.json")


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [SAYSO, "serve", MODEL, "--replicas", "1", "--port", str(port)]
    # In a session of its own, so that Ctrl-C reaches it once, from here.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            # The server prints one line when it is ready, and none if it fails.
            if not server.stdout or not server.stdout.readline():
                return server.wait()
            print(f"\n{json.loads(TICKET.read_text())['state']}\n", flush=True)
            asked = subprocess.run([SAYSO, "ask", TICKET, "--url", f"http://127.0.0.1:{port}"])
            print(flush=True)
            return asked.returncode
        except KeyboardInterrupt:
            return 130
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    sys.exit(main())
