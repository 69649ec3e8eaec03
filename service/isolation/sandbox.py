"""The bubblewrap command for a job whose code is not trusted.

It sees the system and Python read-only, the files that it is given, and a scratch folder of limited
size at /tmp. It has no network and sees no other process.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

#: Inside the sandbox: the job's own files, and its copy of them.
SOURCE, SCRATCH, WORK = "/source", "/tmp", "/tmp/work"
SHARED_MEMORY = "/dev/shm"
#: Linux gives a sandbox its own /proc only if some mount of proc has nothing mounted over it, and
#: NVIDIA's container runtime covers part of /proc. A second mount here serves; no job sees it.
SPARE_PROC = "/run/spare-proc"
INSTALL = "Install bubblewrap 0.8 or later: apt install bubblewrap, or conda-forge's."
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys")
# Not the whole of /etc, where the service's settings may be.
_ETC = ("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "passwd", "group")
_ETC_FOR_NETWORK = ("hosts", "resolv.conf", "nsswitch.conf")
# The hub's client loads its certificates even when it is offline.
_CERTIFICATES = ("ssl/certs", "pki/tls/certs")
_NAME_PATHS = re.compile(
    r"CUDA_HOME|ONEAPI_ROOT|(CUDA|ROCM|ASCEND_HOME|LD_LIBRARY)_PATH|SSL_CERT_\w+|\w+_CA_BUNDLE"
)
# NVIDIA, AMD and Intel GPUs, WSL's, the kernel's class of accelerators (Gaudi), and Ascend.
_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel", "davinci*", "devmm_svm", "hisi_hdc")
_NOBODY = 65534


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    environment: Mapping[str, str]
    #: Bytes of scratch, and the most processes and threads.
    disk: int
    processes: int
    network: bool = False
    #: A folder that it gets a copy of, under the same path.
    home: Path | None = None
    readable: Sequence[Path] = ()
    #: These stay out of sight even inside a readable folder.
    hidden: Sequence[Path] = ()

    @property
    def variables(self) -> dict[str, str]:
        cache = {"XDG_CACHE_HOME": f"{SCRATCH}/.cache", "PARITY_CACHE_DIR": f"{SCRATCH}/.parity"}
        # Those of the worker's compilers and of the hub's client are not writable.
        kept = {
            name: value
            for name, value in self.environment.items()
            if not name.endswith(("CACHE_DIR", "EXTENSIONS_DIR", "HF_HOME"))
        }
        return kept | cache | {"HOME": SCRATCH, "TMPDIR": SCRATCH, "USER": "job"}

    def command(self, *arguments: str) -> list[str]:
        """Runs `inside.py` with these arguments."""
        bwrap = shutil.which("bwrap") or "bwrap"
        etc = (
            Path("/etc", name)
            for name in (*_ETC, *_CERTIFICATES, *(_ETC_FOR_NETWORK * self.network))
        )
        named = (value for name, value in self.environment.items() if _NAME_PATHS.fullmatch(name))
        toolkits = filter(None, ":".join(named).split(":"))
        shown = _outermost(
            [*map(Path, (*_SYSTEM, *toolkits)), *etc, *python_folders(), *self.readable]
        )
        size = ("--size", str(self.disk), "--tmpfs")
        command = [
            *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
            *("--share-net",) * self.network,
            *("--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev"),
            *(word for device in _devices() for word in ("--dev-bind", device, device)),
            *(*size, SHARED_MEMORY, *size, SCRATCH, "--dir", WORK, "--chdir", WORK),
            *self._mounts(shown),
            *(("--ro-bind", str(self.home), SOURCE) if self.home else ()),
            *(("--symlink", WORK, str(self.home)) if self.home else ()),
            *("--remount-ro", "/dev", "--remount-ro", "/"),
            *(sys.executable, "-P", "-m", f"{__package__}.inside", str(self.processes)),
            *(str(self.disk), *arguments),
        ]
        return self._as_nobody(bwrap, shown) + command if os.geteuid() == 0 else command

    def _mounts(self, shown: Sequence[Path]) -> Iterator[str]:
        hidden = [
            folder / path.resolve().relative_to(folder.resolve())
            for folder in shown
            for path in self.hidden
            if path.is_dir() and path.resolve().is_relative_to(folder.resolve())
        ]
        yield from _read_only(shown)
        for path in hidden:
            yield from ("--tmpfs", str(path))
            yield from _read_only(each for each in self.readable if path in each.parents)
            yield from ("--remount-ro", str(path))

    def _as_nobody(self, bwrap: str, shown: Sequence[Path]) -> list[str]:
        """No limit on processes binds root. An outer sandbox puts the same folders where another
        user can reach them, whatever the folders around them allow."""
        own = [Path(bwrap).resolve().parents[1], *filter(None, [self.home])]
        return [
            *(bwrap, "--die-with-parent", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"),
            *("--bind-try", SPARE_PROC, SPARE_PROC),
            *("--dir", SCRATCH, *_read_only(_outermost([*shown, *own]))),
            *("setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"),
        ]

    def problem(self) -> str | None:
        """Why it does not work on this machine; None if it does. It is tried from the inside."""
        if sys.platform != "linux":
            return "The sandbox needs Linux, with bubblewrap."
        if shutil.which("bwrap") is None:
            return f"bwrap is not on PATH. {INSTALL}"
        command = self.command("test", *map(str, self.hidden))
        ran = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        if ran.returncode == 0:
            return None
        said = ran.stderr.strip().rpartition("\n")[2].rstrip(".")
        if "mount proc" in said:
            return (
                f"The sandbox does not work ({said}). Part of /proc is covered, as Docker and "
                f"NVIDIA's runtime do. Mount proc at {SPARE_PROC} too: see docs/service.md."
            )
        return (
            f"The sandbox does not work ({said}). {INSTALL} It needs unprivileged user "
            "namespaces, which Docker forbids by default: see docs/service.md."
        )


def _read_only(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        # Left to itself, bwrap makes the folders above it for their owner alone.
        yield from ("--dir", str(path.parent), "--ro-bind-try", str(path), str(path))


def _outermost(paths: Iterable[Path]) -> list[Path]:
    """A folder that holds the scratch folder's place cannot be shown."""
    kept = {path.absolute() for path in paths if not Path(SCRATCH).is_relative_to(path)}
    return sorted(path for path in kept if kept.isdisjoint(path.parents))


def _devices() -> list[str]:
    return [str(path) for pattern in _DEVICES for path in Path("/dev").glob(pattern)]


@cache
def python_folders() -> list[Path]:
    """This Python and its packages. Of a project that is installed in place, only its packages:
    the folder around them may hold the service's data."""
    folders = [sys.prefix, sys.base_prefix, str(Path(sys.executable).resolve().parents[1])]
    folders += sys.path[0 if sys.flags.safe_path else 1 :]
    for package in distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            found = map(find_spec, (package.read_text("top_level.txt") or "").split())
            folders += [p for spec in found if spec for p in spec.submodule_search_locations or ()]
    return [Path(folder) for folder in folders if folder and Path(folder).exists()]
