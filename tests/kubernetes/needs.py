"""Says what `make test-cluster` lacks. It needs no package, because it runs before any is installed."""

import os
import shutil
import sys
from pathlib import Path


def missing():
    folder = Path(os.environ.get("SAYSO_TEST_KUBERAY") or os.devnull)
    if not (os.access(folder / "operator", os.X_OK) and (folder / "crd/ray.io_rayservices.yaml").is_file()):
        yield (
            "SAYSO_TEST_KUBERAY, naming a folder with the program of KubeRay 1.7.0's operator as `operator`, "
            "and its CRDs in `crd/`"
        )
    if os.geteuid() or not Path("/sys/fs/cgroup/memory").is_dir():
        yield "root, on Linux with cgroup v1"
    for program in ("apt-get", "micromamba", "g++", "ip", "curl", "openssl"):
        if not shutil.which(program):
            yield f"the program {program}"


if __name__ == "__main__" and (needs := list(missing())):
    sys.exit("\n  - ".join(["make test-cluster needs:", *needs]))
