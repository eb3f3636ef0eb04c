"""`make test-hosts`: runs steps.py in namespaces of its own, with no route out. Arguments go to pytest.

Every process, mount and link of the test belongs to those namespaces, so the system removes them however it ends.
"""

import os
import shutil
import sys
from pathlib import Path

from tests import releases

PROGRAMS = {"unshare": "util-linux", "ip": "iproute2", "strace": "strace", "wirefilter": "vde2", "vde_plug": "vde2"}
# Without a name server, a look-up goes to loopback, where the trace shows it. The shell stays to collect orphans.
INSIDE = 'mount --bind /dev/null /etc/resolv.conf; mount -t tmpfs hosts /run && ip link set lo up && "$@"; exit $?'

if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
    sys.exit(f"make test-hosts needs root on Linux, and these packages of Debian's: {' '.join(set(PROGRAMS.values()))}")
# The model's tokenizer comes from this one, and nothing inside can reach the hub.
releases.download()
unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c", INSIDE, "sh"]
pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--basetemp=/run/pytest", "-xsv", "--tb=short"]
command = [*unshare, *pytest, str(Path(__file__).with_name("steps.py")), *sys.argv[1:]]
os.execvpe(command[0], command, os.environ | {"HF_HUB_OFFLINE": "1"})
