"""The sandbox where part of /proc is covered, as under NVIDIA's container runtime."""

import os
import subprocess
import sys

import pytest
from parity_service.isolation.sandbox import SPARE_PROC

from tests.programs import require

SCRIPT = """
from parity_service.isolation.sandbox import Sandbox
print(Sandbox(environment={"PATH": "/usr/bin:/bin"}, disk=2**20, processes=100).problem())
"""


def problem_after(*mounts):
    """The mounts are made in a namespace of this test's own."""
    steps = ["mount -t tmpfs none /run", "mount -t tmpfs none /proc/driver", *mounts]
    command = ["unshare", "--mount", "sh", "-ec", f'{"; ".join(steps)}; exec "$@"', "sh"]
    return subprocess.check_output([*command, sys.executable, "-P", "-c", SCRIPT], text=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_a_second_mount_of_proc_makes_the_sandbox_work():
    require("bwrap")
    assert f"Mount proc at {SPARE_PROC}" in problem_after()
    spare = f"mount -t proc -o nosuid,nodev,noexec,hidepid=2 proc {SPARE_PROC}"
    assert problem_after(f"mkdir {SPARE_PROC}", spare) == "None\n"
