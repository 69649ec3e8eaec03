"""The supervisor's handles on the warm parent and on its children."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path

import psutil

from . import WARM_UP
from .scratch import scratch_bytes

# The variables that torch, its compilers and the hub's client read. Others may hold secrets.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|CPATH|VIRTUAL_ENV|CONDA_PREFIX|PARITY_CACHE_DIR"
    r"|\w+_CA_BUNDLE|\w*LIBRARY_PATH|(HTTPS?|ALL|NO)_PROXY|(PYTHON|TORCH|PYTORCH|CUDA)\w*"
    r"|(LC|LD|XDG|SSL_CERT|HF|TRANSFORMERS|TOKENIZERS|NVIDIA|NCCL|CUBLAS|CUDNN|TRITON|ROCM|HIP|OMP"
    r"|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|ORT|THP|MALLOC|GLIBC"
    r"|HSA|ROCR|ZE|ONEAPI|SYCL|CCL|ASCEND|HCCL|HABANA|PT_HPU|MLU|MUSA|NEURON)_\w+",
    re.IGNORECASE,
)
_SECRET = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_KEY$", re.IGNORECASE)
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    # By default, idle OpenMP threads spin for milliseconds, which made a small job 20 times slower
    # on a busy machine. This shorter spin still covers the gap between two operators.
    "GOMP_SPINCOUNT": "1000",
    # A page fault costs more than most arithmetic on that page. So torch and glibc ask for huge
    # pages, and glibc keeps up to 256 MiB of freed blocks under 32 MiB for the next tensors.
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}"
    f":glibc.malloc.trim_threshold={2**28}",
}


def job_environment(threads: int, extra: Collection[str]) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if name in extra or (_PASSED.fullmatch(name) and not _SECRET.search(name))
    }
    return _DEFAULTS | passed | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """A proxy's address may hold a password too."""
    return {
        name: value
        for name, value in environment.items()
        if not (_SECRET.search(name) or name.upper().endswith("_PROXY"))
    }


class Child:
    """One job process. `status` carries its id and later its exit code, from the warm parent."""

    def __init__(self, status: socket.socket, events: socket.socket, output: FileIO) -> None:
        self.status, self.events, self.output = status, events, output
        self.process: psutil.Process | None = None
        self.exit_code: int | None = None
        self.gone = self.warmed_up = self.in_sandbox = False
        self._descendants: list[psutil.Process] = []
        self._listed_at = time.monotonic()

    def read_status(self) -> None:
        try:
            numbers = self.status.recv(64).split()
        except ConnectionError:
            numbers = []
        self.gone = not numbers
        for number in map(int, numbers):
            if self.process is None and not self.gone:
                try:
                    self.process = psutil.Process(number)
                except psutil.NoSuchProcess:
                    self.gone = True
            else:
                # As a shell does, bubblewrap adds 128 to the signal that ended its program.
                by_signal = self.in_sandbox and number > 128
                self.exit_code, self.gone = 128 - number if by_signal else number, True

    def memory(self) -> int:
        """Resident bytes. A limit on address space would not do: CUDA reserves terabytes."""
        if time.monotonic() - self._listed_at > 1:  # Listing reads every process on the host.
            self._list_descendants()
        total = 0
        for process in filter(None, (self.process, *self._descendants)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def scratch(self) -> int:
        """Bytes of the files in its sandboxes, which are memory too. Call `memory` first."""
        return scratch_bytes([each.pid for each in self._descendants]) if self.in_sandbox else 0

    def kill(self) -> None:
        """Kill the process, its group, and any descendants that have left the group."""
        if self.process is None:
            return
        if self.exit_code is None:
            self._list_descendants()
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for process in (self.process, *self._descendants):
            with suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        for channel in (self.status, self.events, self.output):
            channel.close()

    def _list_descendants(self) -> None:
        self._listed_at = time.monotonic()
        with suppress(psutil.Error):
            self._descendants = self.process.children(recursive=True) if self.process else []


class WarmParent:
    """Starts the warm parent process at once, and restarts it if it dies."""

    def __init__(self, environment: Mapping[str, str], *, keep_spare: bool = False) -> None:
        self._environment = {**_DEFAULTS, **environment}
        self._lock = threading.Lock()
        self._keeps_spare = keep_spare
        self._spare: Child | None = None
        #: Holds the jobs' folders. The parent removes it when it exits, even if we were killed.
        self.scratch = Path(tempfile.mkdtemp(prefix="parity-"))
        self._start()

    def _start(self) -> None:
        self._control, far_end = socket.socketpair()
        # -P: a file in the working directory must not shadow a library.
        program = [sys.executable, "-P", "-m", f"{__package__}.parent"]
        with far_end:
            self._process = subprocess.Popen(
                [*program, str(far_end.fileno()), self.scratch],
                env=self._environment,
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                # Keep Ctrl-C from reaching it. This process handles that, and ends jobs cleanly.
                start_new_session=True,
            )

    def fork(self) -> Child:
        """Returns at once; the child's status arrives when the imports are done."""
        with self._lock:
            spare, self._spare = self._spare, None
            if spare and (self._process.poll() is not None or _closed(spare.events)):
                spare.close()
                spare = None
            child = spare or self._fork()
            if self._keeps_spare:  # The next job then does not wait for its fork.
                self._spare = self._fork()
            return child

    def warm_up_spare(self) -> None:
        """Have the spare process warm itself up, now that the cores are free."""
        with self._lock, suppress(OSError):
            if self._spare and not self._spare.warmed_up:
                self._spare.warmed_up = True
                self._spare.events.send(WARM_UP)

    def _fork(self) -> Child:
        status, far_status = socket.socketpair()
        events, far_events = socket.socketpair()
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        with far_status, far_events, FileIO(writer, "w"):
            far_ends = [far_status.fileno(), far_events.fileno(), writer]
            try:
                socket.send_fds(self._control, [b"f"], far_ends)
            except ConnectionError:
                self._stop()
                self._start()
                socket.send_fds(self._control, [b"f"], far_ends)
        return Child(status, events, FileIO(reader))

    def close(self) -> None:
        with self._lock:
            if self._spare:
                self._spare.close()
            self._stop()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _stop(self) -> None:
        self._control.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:  # Still importing, so it has no children.
            self._process.kill()
            self._process.wait()


def _closed(channel: socket.socket) -> bool:
    try:
        return not channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
