"""Loopback stand-ins: a forge that enforces GitHub's and GitLab's documented rules and serves git
over HTTP, and a plain receiver for callbacks."""

import base64
import json
import os
import re
import subprocess
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

TOKEN = "forge-token-5f3a9c"


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes


class Receiver:
    """Answers from `replies`, each (status, headers, text), and then with `answer`."""

    def __init__(self):
        self.requests, self.replies = [], deque()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.command, self.path, headers, body)
                reply = outer.replies.popleft() if outer.replies else outer.answer(request)
                outer.requests.append(request)
                status, headers, text = reply
                content = text if isinstance(text, bytes) else text.encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(content)}.items():
                    self.send_header(name, str(value))
                with suppress(ConnectionError):  # A client may have given up waiting.
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = handle_any

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def answer(self, request):
        return 200, {}, "ok"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class MockForge(Receiver):
    """`statuses` has what it accepted, by (repository, commit); `violations` what broke a rule."""

    def __init__(self, root=None):
        super().__init__()
        self.root = root
        self.statuses, self.violations = defaultdict(list), []
        #: GitLab's, newest first; and the public key of a GitHub App, with its live tokens.
        self.pipelines, self.merge_requests = [], []
        self.app_key, self.tokens, self.token_life = None, {TOKEN}, timedelta(hours=1)

    def states(self, repository, commit):
        return [status["state"] for status in self.statuses[repository, commit]]

    def answer(self, request):
        if ".git/" in request.path:
            return self._git(request)
        if request.path.endswith("/info/refs?service=git-upload-pack"):
            return 301, {"Location": request.path.replace("/info/", ".git/info/")}, ""
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.path.endswith(("/installation", "/app/installations/42/access_tokens")):
            return self._app(request, token)
        if token not in self.tokens:
            return 401, {}, '{"message": "Bad credentials"}'
        if request.method == "GET" and (found := self._gitlab_read(request.path)) is not None:
            return 200, {}, json.dumps(found)
        commit = "([0-9a-f]{40}|[0-9a-f]{64})"
        for pattern, judge in (
            (rf"/api/v[13]/repos/([^/]+/[^/]+)/statuses/{commit}", _github_refusal),
            (rf"/api/v4/projects/([^/]+)/statuses/{commit}", _gitlab_refusal),
        ):
            if request.method == "POST" and (found := re.fullmatch(pattern, request.path)):
                status, earlier = (
                    json.loads(request.body),
                    self.statuses[unquote(found[1]), found[2]],
                )
                named = status.get("pipeline_id"), found[2], status.get("ref")
                if named[0] and named not in [
                    (p["id"], p["sha"], p["ref"]) for p in self.pipelines
                ]:
                    self.violations.append(f"no pipeline {named}")
                if refusal := judge(request, status, earlier):
                    self.violations.append(refusal[1])
                    return refusal[0], {}, json.dumps({"message": refusal[1]})
                earlier.append(status)
                return 201, {}, json.dumps(status)
        self.violations.append(request.path)
        return 404, {}, '{"message": "Not Found"}'

    def _gitlab_read(self, path):
        path, _, query = path.partition("?")
        asked = dict(parse_qsl(query))
        size = min(int(asked.get("per_page", 20)), 100)
        page = slice(first := (int(asked.get("page", 1)) - 1) * size, first + size)
        if path.endswith("/pipelines"):
            return [each for each in self.pipelines if each["sha"] == asked["sha"]][page]
        if path.endswith("/merge_requests"):  # The list leaves the pipeline out.
            return [{**each, "head_pipeline": None} for each in self.merge_requests][page]
        return next((m for m in self.merge_requests if path.endswith(f"requests/{m['iid']}")), None)

    def install_app(self):
        """The private key of the App 1234."""
        key = rsa.generate_private_key(65537, 2048)
        self.app_key = key.public_key()
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        return pem.decode()

    def _app(self, request, token):
        claims = jwt.decode(token, self.app_key, ["RS256"], issuer="1234")
        if claims["exp"] - time.time() > 600:
            return 401, {}, '{"message": "\'exp\' is too far in the future"}'
        if request.method == "GET":
            return 200, {}, '{"id": 42}'
        self.tokens = {token := f"ghs_{len(self.requests)}"}
        expires = f"{datetime.now(UTC) + self.token_life:%Y-%m-%dT%H:%M:%SZ}"
        return 201, {}, json.dumps({"token": token, "expires_at": expires})

    def _git(self, request):
        login = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
        if login.partition(b":")[2].decode() not in self.tokens:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, ""
        path, _, query = request.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.git_protocol(request),
            "REQUEST_METHOD": request.method,
            "PATH_INFO": path.replace(".git/", "/.git/"),
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
        }
        output = subprocess.run(
            ["git", "http-backend"], env=variables, input=request.body, capture_output=True
        ).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return int(headers.pop("Status", "200")[:3]), headers, content

    def git_protocol(self, request):
        return request.headers.get("git-protocol", "")


def _github_refusal(request, status, earlier):
    description = status.get("description", "")
    if "user-agent" not in request.headers:
        return 403, "a User-Agent is required"
    if set(status) - {"state", "target_url", "description", "context"}:
        return 422, "unknown field"
    if status.get("state") not in ("error", "failure", "pending", "success"):
        return 422, "state is not included in the list"
    if len(description) > 140 and "/api/v3/" in request.path:
        return 422, "description is too long (maximum is 140 characters)"
    if any(ord(character) > 0xFFFF for character in description):
        return 422, "description doesn't accept 4-byte Unicode"
    if len(earlier) >= 1000:
        return 422, "this SHA and context has reached the maximum number of statuses"
    return None


def _gitlab_refusal(request, status, earlier):
    if set(status) - {
        "state",
        "name",
        "context",
        "ref",
        "target_url",
        "description",
        "pipeline_id",
    }:
        return 400, "unknown field"
    if status.get("state") not in (
        "pending",
        "running",
        "success",
        "failed",
        "canceled",
        "skipped",
    ):
        return 400, "state does not have a valid value"
    if any(len(status.get(field, "")) > 255 for field in ("ref", "target_url", "description")):
        return 400, "a field is too long (maximum is 255 characters)"
    on_ref = [
        each["state"]
        for each in earlier
        if all(each.get(key) == status.get(key) for key in ("ref", "pipeline_id"))
    ]
    if status["state"] == "pending" and on_ref[-1:] == ["pending"]:
        return 400, "Cannot transition status via :enqueue from :pending"
    return None
