"""The commit that a webhook's job tests. It is stored with the job, and holds no secret."""

from ..store.records import Job, Tags
from .protocols.base import Change


class Source(Change):
    repository: str
    #: The service's address, from the API process. A worker's settings may not have it.
    site: str

    @classmethod
    def of(cls, job: Job) -> "Source | None":
        return None if job.source is None else cls.model_validate(job.source)

    @property
    def tags(self) -> Tags:
        # Refs cannot contain a colon, so a fork's `main` is never confused with the repository's.
        branch = f"fork:{self.branch}" if self.fork else self.branch or self.ref
        return Tags(
            repository=self.repository,
            commit=self.commit,
            branch=branch[:300],
            pull_request=self.pull_request,
        )
