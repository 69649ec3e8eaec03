"""Git's order of commits, as far as it is known."""

import heapq
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

Parents = Mapping[str, Sequence[str]]
#: How many ancestors are asked for: more than lie between two runs of even a nightly job.
MOST_COMMITS = 1000
#: With a commit added, git lists it and its ancestors. Unlike --parents, this format gives the
#: parents of a shallow clone's oldest commit too.
LOG_COMMAND = ("rev-list", "--format=raw", f"--max-count={MOST_COMMITS}")
#: A hash, or as little of its start as git accepts.
HASH = re.compile("[0-9a-fA-F]{4,64}")


def parents_in(log: str) -> dict[str, list[str]]:
    """From the output of `LOG_COMMAND`, in which every line of a message is indented."""
    found: dict[str, list[str]] = {}
    own: list[str] = []
    for word, name in re.findall("^(commit|parent) ([0-9a-f]{40,64})", log, re.MULTILINE):
        if word == "commit":
            own = found.setdefault(name, [])
        else:
            own.append(name)
    return found


class Graph:
    """A commit without parents here may have some that nobody has told of."""

    def __init__(self, parents: Parents) -> None:
        self._parents: dict[str, list[str]] = {}
        # A commit is deeper than all of its ancestors.
        self._depth: dict[str, int] = {}
        # As bits, the commits without parents that each leads back to.
        self._origins: dict[str, int] = {}
        origins = 0
        for commit in _parents_first(parents):
            # This leaves out a parent that would close a circle, which only bad input can.
            own = self._parents[commit] = [p for p in parents.get(commit, ()) if p in self._depth]
            self._depth[commit] = 1 + max((self._depth[p] for p in own), default=0)
            self._origins[commit] = 0 if own else 1 << origins
            origins += not own
            for parent in own:
                self._origins[commit] |= self._origins[parent]
        self._sorted = sorted(self._depth)

    def whole_names(self, written: Iterable[str]) -> dict[str, str]:
        """Each short hash stands for the one commit, here or among the others, that starts so."""
        names = {each: each.lower() if HASH.fullmatch(each) else each for each in written}
        others = sorted(set(names.values()))
        for each, name in names.items():
            if len(name) < 40 and HASH.fullmatch(name):
                longer = [*_starting(self._sorted, name), *_starting(others, name)]
                longest = max(longer, key=len)
                names[each] = longest if all(map(longest.startswith, longer)) else name
        return names

    def ancestors_among(self, commits: Sequence[str]) -> list[int]:
        """For each, as bits by their places in `commits`, those that it descends from."""
        bits = {commit: 1 << at for at, commit in enumerate(commits)}
        waiting = [commit for commit in commits if commit in self._depth]
        lowest = min((self._depth[commit] for commit in waiting), default=0)
        reached = set(waiting)
        while waiting:
            for parent in self._parents[waiting.pop()]:
                if parent not in reached and self._depth[parent] >= lowest:
                    reached.add(parent)
                    waiting.append(parent)
        found: dict[str, int] = {}
        for commit in sorted(reached, key=self._depth.__getitem__):
            found[commit] = 0
            for parent in self._parents[commit]:
                found[commit] |= found.get(parent, 0) | bits.get(parent, 0)
        return [found.get(commit, 0) for commit in commits]

    def have_one_past(self, one: str, other: str) -> bool:
        """If so, no commit that is missing here can make one the ancestor of the other."""
        return one in self._origins and self._origins[one] == self._origins.get(other)

    def between(self, older: str, newer: str) -> list[str]:
        """Those of `git log older..newer` but for `newer`, the newest first."""
        if older not in self._depth or newer not in self._depth:
            return []
        wanted = {newer: True, older: False}
        heap = sorted((-self._depth[commit], commit) for commit in wanted)
        found = []
        while any(wanted[commit] for _, commit in heap):
            _, commit = heapq.heappop(heap)
            found += [commit] if wanted[commit] and commit != newer else []
            for parent in self._parents[commit]:
                if parent not in wanted:
                    heapq.heappush(heap, (-self._depth[parent], parent))
                wanted[parent] = wanted.get(parent, True) and wanted[commit]
        return found


def _parents_first(parents: Parents) -> Iterator[str]:
    seen: set[str] = set()
    waiting = [(commit, False) for commit in parents]
    while waiting:
        commit, is_ready = waiting.pop()
        if is_ready:
            yield commit
        elif commit not in seen:
            seen.add(commit)
            waiting.append((commit, True))
            waiting += ((parent, False) for parent in parents.get(commit, ()))


def _starting(names: Sequence[str], start: str) -> Sequence[str]:
    return names[bisect_left(names, start) : bisect_left(names, f"{start}g")]
