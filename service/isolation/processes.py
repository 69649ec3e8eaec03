"""The supervisor's handles on the warm parent and on its children."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress

import psutil

# What torch, its compilers and the hub's client read. Anything else may be someone's secret.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|CPATH|VIRTUAL_ENV|CONDA_PREFIX|PARITY_CACHE\w*"
    r"|\w+_CA_BUNDLE|\w*LIBRARY_PATH|(HTTPS?|ALL|NO)_PROXY|(PYTHON|TORCH|PYTORCH|CUDA)\w*"
    r"|(LC|LD|XDG|SSL_CERT|HF|TRANSFORMERS|TOKENIZERS|NVIDIA|NCCL|CUBLAS|CUDNN|TRITON|ROCM|HIP|OMP"
    r"|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|ORT|MALLOC)_\w+",
    re.IGNORECASE,
)
_SECRET = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_KEY$", re.IGNORECASE)


def job_environment(threads: int, extra: Collection[str]) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if name in extra or (_PASSED.fullmatch(name) and not _SECRET.search(name))
    }
    return passed | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


class Child:
    """One job process. `status` carries its id and later its exit code, from the warm parent."""

    def __init__(self, status: socket.socket, events: socket.socket, output: socket.socket) -> None:
        self.status, self.events, self.output = status, events, output
        self.process: psutil.Process | None = None
        self.exit_code: int | None = None
        self.gone = False

    def read_status(self) -> None:
        numbers = self.status.recv(64).split()
        self.gone = not numbers
        for number in map(int, numbers):
            if self.process is None:
                self.process = _process(number)
            else:
                self.exit_code, self.gone = number, True

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process:
                return [self.process, *self.process.children(recursive=True)]
        return []

    def memory(self) -> int:
        """Resident bytes. A limit on address space would not do: CUDA reserves terabytes."""
        total = 0
        for process in self.family():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def kill(self) -> None:
        if self.exit_code is not None or self.process is None:
            return
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        for channel in (self.status, self.events, self.output):
            channel.close()


def _process(pid: int) -> psutil.Process:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        raise ChildProcessError("It was killed before it could start.") from None


class WarmParent:
    """Starts importing at once, and again if it is ever found dead."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {"PYTHONUNBUFFERED": "1", **environment}
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the working directory must not shadow a library.
                [sys.executable, "-P", "-m", f"{__package__}.parent", str(theirs.fileno())],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                # Ctrl-C is for the process in charge, which then ends the jobs in order.
                start_new_session=True,
            )

    def fork(self) -> Child:
        """Returns at once; the child's status arrives when the imports are done."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        try:
            with self._lock:
                try:
                    socket.send_fds(self._control, [b"f"], [end.fileno() for end in theirs])
                except ConnectionError:
                    self._stop()
                    self._start()
                    socket.send_fds(self._control, [b"f"], [end.fileno() for end in theirs])
        finally:
            for end in theirs:
                end.close()
        return Child(*ours)

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        self._control.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:  # Still importing, so it has no children.
            self._process.kill()
            self._process.wait()
