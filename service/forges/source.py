"""Where a hook's job comes from. It is stored with the job, and holds no secret."""

from ..store.records import Job, Tags
from .protocols.base import Change


class Source(Change):
    repository: str
    #: The service's address as the API knew it: a worker's own settings may not say.
    site: str

    @classmethod
    def of(cls, job: Job) -> "Source | None":
        return None if job.source is None else cls.model_validate(job.source)

    @property
    def tags(self) -> Tags:
        # No ref has a colon, so that a fork's `main` is never taken for the repository's.
        branch = f"fork:{self.branch}" if self.fork else self.branch or self.ref
        return Tags(
            repository=self.repository,
            commit=self.commit,
            branch=branch[:300],
            pull_request=self.pull_request,
        )
