"""What differs between the forges: how each signs, words an event, and takes a status."""

from .base import Forge
from .gitea import Gitea
from .github import GitHub
from .gitlab import GitLab

FORGES: dict[str, Forge] = {forge.name: forge for forge in (GitHub(), GitLab(), Gitea())}
