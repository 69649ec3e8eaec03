"""Fetches one exact commit from a registered clone URL."""

import base64
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import tenacity

from parity.core.errors import Refusal

from ..jobs.history.graph import LOG_COMMAND, MOST_COMMITS, Parents, parents_in
from ..notify.exchange import UNANSWERED, Rejected
from .app_tokens import token_for
from .repositories import Repository
from .source import Source

# A forge may announce a pull request a moment before its ref can be fetched.
_RETRY_FETCH = tenacity.Retrying(
    retry=tenacity.retry_if_result(bool),
    wait=tenacity.wait_exponential(multiplier=0.5, exp_base=4),
    stop=tenacity.stop_after_attempt(3),
    retry_error_callback=lambda state: state.outcome and state.outcome.result(),
)
# Deep enough to reach a commit that a few later pushes have followed.
_FALLBACK_DEPTH = 200
# A server that cannot leave the files out sends those of every ancestor, which may take long.
_ANCESTORS_SECONDS = 30
_FETCH = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
_KEPT_GIT_VARIABLES = ("GIT_SSL_", "GIT_SSH", "GIT_EXEC_PATH", "GIT_CONFIG_GLOBAL")


class _Git:
    """Runs git on a temporary repository outside the checkout, where the job cannot see it."""

    def __init__(self, repository: Repository, store: Path, seconds: float) -> None:
        try:
            token = token_for(repository)
        except (Rejected, *UNANSWERED) as error:
            raise Refusal(
                f"GitHub gave the App no token ({error}). Check that it is installed on the "
                "repository, with Contents: read and Commit statuses: write."
            ) from None
        login = base64.b64encode(f"{repository.protocol.git_user}:{token}".encode()).decode()
        self._secrets, self.printed = (token, login), ""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        # Passed through the environment, so that the token is in no URL, command line or file.
        config = {
            "http.extraHeader": f"Authorization: Basic {login}",
            "http.followRedirects": "false",
            "credential.helper": "",
            "core.hooksPath": os.devnull,
            "core.autocrlf": "false",
            "gc.auto": "0",
            "maintenance.auto": "false",
        }
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_KEPT_GIT_VARIABLES) or not name.startswith(("GIT_", "PARITY_"))
        } | {
            "GIT_DIR": str(store),
            "GIT_TERMINAL_PROMPT": "0",
            # Git LFS would take its server's address from the commit.
            "GIT_LFS_SKIP_SMUDGE": "1",
            "GIT_CONFIG_COUNT": str(len(config)),
            "LC_ALL": "C",
        }
        for number, (key, value) in enumerate(config.items()):
            self._environment[f"GIT_CONFIG_KEY_{number}"] = key
            self._environment[f"GIT_CONFIG_VALUE_{number}"] = value

    def error_of(self, *arguments: str) -> str | None:
        """None if the command succeeds. What it printed is then in `printed`."""
        try:
            process = subprocess.Popen(
                ["git", *arguments],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise Refusal("The worker has no git to fetch the commit with. Install it.") from None
        with process:
            try:
                printed, output = process.communicate(timeout=self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise Refusal(
                    f"Fetching the commit took over {self._seconds:g} s (PARITY_FETCH_TIMEOUT)."
                ) from None
        if process.returncode == 0:
            self.printed = printed.decode(errors="replace")
            return None
        text = output.decode(errors="replace")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        if "terminal prompts disabled" in text:
            return "The forge refused the token. Register the repository with one that can read it."
        return " ".join(text.replace("fatal: ", "").split())[:500] or "git failed."

    def run(self, *arguments: str) -> None:
        if error := self.error_of(*arguments):
            raise Refusal(f"Cannot check the commit out: {error}")

    def parents(self, commit: str) -> Parents:
        """Of the commit, and of those of its ancestors that have been fetched."""
        self.run(*LOG_COMMAND, commit)
        return parents_in(self.printed)

    def hurry(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)


def check_out(
    repository: Repository,
    source: Source,
    folder: Path,
    seconds: float,
    are_known: Callable[[Sequence[str]], bool] = lambda _: True,
) -> Parents:
    """Put the commit's files in the empty `folder`. Raises `Refusal` with the cause.

    Returns its parents and, unless those `are_known`, its ancestors' too.
    """
    with tempfile.TemporaryDirectory(prefix="git-", dir=folder.parent) as store:
        git = _Git(repository, Path(store), seconds)
        hashing = "sha1" if len(source.commit) == 40 else "sha256"
        git.run("init", "--quiet", "--bare", "--template=", f"--object-format={hashing}")
        url = repository.protocol.fetch_url(repository.clone_url)
        if error := _RETRY_FETCH(_fetch, git, url, source):
            raise Refusal(f"Cannot fetch {source.commit[:7]}: {error}")
        git.run("-C", str(folder), "--work-tree=.", "read-tree", "--reset", "-u", source.commit)
        parents = git.parents(source.commit)
        if not are_known(parents.get(source.commit, ())):
            # Without them the order of commits is unknown, which is no reason to fail the job.
            with suppress(Refusal):
                git.hurry(_ANCESTORS_SECONDS)
                git.run(
                    *_FETCH, "--filter=tree:0", f"--depth={MOST_COMMITS}", "--", url, source.commit
                )
                parents = git.parents(source.commit)
        return parents


def _fetch(git: _Git, url: str, source: Source) -> str | None:
    """Returns git's error, or None on success."""
    error = git.error_of(*_FETCH, "--depth=1", "--", url, source.commit)
    # Some servers refuse a fetch by hash. Fetch the ref's recent history instead.
    if error and "unadvertised" in error:
        git.error_of(*_FETCH, f"--depth={_FALLBACK_DEPTH}", "--", url, source.ref)
        return git.error_of("cat-file", "-e", source.commit) and error
    return error
