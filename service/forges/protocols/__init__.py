"""What differs between the forges: signatures, event payloads and the status API."""

from .base import Forge
from .gitea import Gitea
from .github import GitHub
from .gitlab import GitLab

FORGES: dict[str, Forge] = {forge.name: forge for forge in (GitHub(), GitLab(), Gitea())}
