import subprocess
import sys

PROGRAM = """
import logging.config, logging.handlers, sys
from sayso_cluster.worker.deployment import keeping_log_files

log = logging.getLogger("ray.serve")
log.addHandler(logging.handlers.MemoryHandler(1, target=logging.FileHandler(sys.argv[1])))
with keeping_log_files():
    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
log.warning("kept")
"""


def test_serves_log_file_outlives_a_library_that_configures_logging(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "log"], check=True)
    assert (tmp_path / "log").read_text() == "kept\n"
