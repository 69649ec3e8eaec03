"""Gitea, which follows GitHub's payloads and statuses."""

from .base import Headers, hmac_matches, json_text
from .github import GitHub

# A form must be decoded before it can be verified, so limit its size. Gitea lists only a few
# commits in a push, and its deliveries are some tens of kilobytes.
_MAX_FORM_BYTES = 2**20


class Gitea(GitHub):
    name, title = "gitea", "Gitea"
    event_header, id_header = "x-gitea-event", "x-gitea-delivery"
    git_user = "parity"
    description_length = 255

    def matching_secrets(self, headers: Headers, body: bytes, secrets: set[str]) -> set[str]:
        hub = headers.get("x-hub-signature-256", "").removeprefix("sha256=")
        signature = headers.get("x-gitea-signature", hub)
        if (found := hmac_matches(signature, body, secrets)) or len(body) > _MAX_FORM_BYTES:
            return found
        # Gitea signs the JSON, and only then puts it in a form.
        return hmac_matches(signature, json_text(body), secrets)

    def api_url(self, site: str) -> str:
        return f"{site}/api/v1"
