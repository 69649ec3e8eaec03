"""Takes both sides of each branch in the reference, whose author has thereby said that both occur.

Options and values are tried on the reference alone: first options, up to three at once, for other
paths through its code; then values, on each path. Only the few that reach most become trials.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, product

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Reached, Trial
from parity.core.errors import SideError
from parity.probes.branch_edits import float_edits, integer_edits
from parity.probes.defaults import moved
from parity.probes.options import Option, other_options, taken_as_given, taken_on
from parity.sides.torch.observers.branches import Branch, Taken

# For the original options, and for each other path; and in all.
_TRIALS_EACH, _MOST_TRIALS = 3, 12
_MOST_OPTIONS = 3
# In calls of an operator, of which about 30,000 are watched in a second. A pass costs 30 of itself.
_BUDGET, _PASS_COST = 10_000, 30
# Enough for the commonest changes of values, however large the reference.
_FEWEST_PASSES = 12


@dataclass(frozen=True)
class _Tried:
    trial: Trial
    taken: Taken
    #: The options that it has changed.
    names: frozenset[str] = frozenset()
    #: What it counts as reaching.
    reach: set[Hashable] = field(default_factory=set)


def _wanted(branch: Branch, *, smooth: bool) -> list[str]:
    if branch.kind == "smooth" and not smooth:
        return []
    if branch.kind in ("equal", "integers"):
        return (
            ["at"]
            if branch.kind == "equal" or branch.place.startswith(("eq", "ne"))
            else ["below", "at", "above"]
        )
    stepped = branch.kind in ("order", "kink") and branch.threshold
    exact = branch.kind == "order" and branch.threshold == 0
    return ["below", "above", *(["just below", "just above"] if stepped else ["at"] * exact)]


def _with_gates_open(pair: Pair) -> Trial:
    """A scale that still holds its initial 0 hides every branch before it."""
    weights = pair.reference.weights
    zeros = [n for n, t in weights.items() if not (pair.calls or "bias" in n or t.any())]
    if not (opened := {n: t for n, t in moved(pair).items() if n in zeros} if zeros else {}):
        return Trial(example=pair.example)
    label = f"{', '.join(list(opened)[:3])} not 0"
    return Trial(example=pair.example, weights=opened, label=label, trigger=f"with {label}")


class _Search:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._options = pair, pair.once(other_options)
        self._spent, self._passes = 0.0, 0
        self.given = _Tried(_with_gates_open(pair), pair.once(taken_as_given))
        #: By the given inputs, and by the trials that other probes make.
        self.reached = self._reach(self.given.taken)
        for option in self._options if "options" in pair.plan.probes else ():
            self.reached |= self._reach(option.taken) if option.matters else set()
        self.found: list[_Tried] = []

    def _reach(self, taken: Taken, *, smooth: bool = True) -> set[Hashable]:
        if self.given.taken.finite and not taken.finite:
            return set()
        return {*taken.constants, *(s for s in taken.sides if smooth or s[0].kind != "smooth")}

    def _try(
        self, start: _Tried, change: Change, name: str = "", *, smooth: bool = False
    ) -> _Tried | None:
        if self._spent > _BUDGET and self._passes >= _FEWEST_PASSES:
            return None
        self._passes, self._spent = self._passes + 1, self._spent + _PASS_COST
        with suppress(NotApplicable, SideError):
            taken = taken_on(self._pair, trial := change.apply(start.trial))
            self._spent += taken.cost
            if not taken.result.drew_random or self.given.taken.result.drew_random:
                names = start.names | {name} if name else start.names
                self.found.append(_Tried(trial, taken, names, self._reach(taken, smooth=smooth)))
                return self.found[-1]
        return None

    def _alone(self, option: Option) -> _Tried:
        trial = option.change.apply(self.given.trial)
        return _Tried(trial, option.taken, frozenset({option.name}))

    def paths(self) -> Iterator[_Tried]:
        """Each choice of options that runs code which none before it did."""
        switches = [each for each in self._options if not self._only_moves_a_number(each)]
        calls, seen = set(self.given.taken.calls), set[frozenset[int]]()
        level = {frozenset({at}): self._alone(each) for at, each in enumerate(switches)}
        for count in range(1, _MOST_OPTIONS + 1):
            starts = {}
            for chosen, tried in level.items():
                if new := tried.taken.calls - calls:
                    calls |= new
                    yield tried
                # A branch may need two options, neither of which does anything alone.
                if (new or count == 1) and count < _MOST_OPTIONS:
                    starts[chosen] = tried
            level = {}
            for (chosen, start), (at, option) in product(starts.items(), enumerate(switches)):
                if option.name not in start.names and chosen | {at} not in seen:
                    seen.add(chosen | {at})
                    if both := self._try(start, option.change, option.name):
                        level[chosen | {at}] = both

    def _only_moves_a_number(self, option: Option) -> bool:
        is_number = type(option.value) in (int, float)
        return is_number and option.taken.calls == self.given.taken.calls

    def with_numbers_moved(self, path: _Tried) -> _Tried:
        """A factor of 1 on this path hides whether it is applied."""
        for option in filter(self._only_moves_a_number, self._options):
            if option.name not in path.names:
                tried = self._try(path, option.change, option.name)
                path = tried if tried and tried.taken.finite >= path.taken.finite else path
        return path

    def search_values(self, start: _Tried) -> set[Branch]:
        """Returns the branches that it met."""
        pair = self._pair
        # An option may need other values, as a logarithm does.
        if self.given.taken.finite and not start.taken.finite:
            tries = (self._try(start, e.change) for e in float_edits(pair, start.trial, ()))
            start = next((each for each in tries if each and each.reach), start)
        branches = {branch for branch, _ in start.taken.sides}
        # Changes of all the inputs at once reach most, so they get the budget first.
        floats = sorted(float_edits(pair, start.trial, branches), key=lambda each: not each.whole)
        edits = chain(integer_edits(pair, branches), floats)
        known = self.reached | start.reach
        for edit in edits:
            own = (each for each in branches if (each.kind == "integers") == edit.integers)
            if all((b, side) in known for b in own for side in _wanted(b, smooth=edit.smooth)):
                continue
            if tried := self._try(start, edit.change, smooth=edit.smooth):
                known |= tried.reach
                self.reached |= tried.reach if edit.duplicate else set()
                branches |= {branch for branch, _ in tried.taken.sides if tried.reach}
        return branches


def branches(pair: Pair) -> Iterator[Trial | Reached]:
    if pair.known_model or not pair.reference.abilities.modules or pair.reference.is_large:
        raise NotApplicable("only a small module of your own is searched")
    search = _Search(pair)
    counted = search.search_values(search.given)
    paths = [search.given, *search.paths()]
    for path in paths:
        if (start := search.with_numbers_moved(path)) is not search.given:
            search.search_values(start)
        counted |= {branch for branch, _ in path.taken.sides}
    if not (search.found or any(_wanted(each, smooth=False) for each in counted)):
        raise NotApplicable("the reference has no branch that other values or options would take")
    for _ in range(min(_TRIALS_EACH * (len(paths) + 1), _MOST_TRIALS) if search.found else 0):
        best = max(search.found, key=lambda each: len(each.reach - search.reached))
        if best.reach <= search.reached:
            break
        search.reached |= best.reach
        yield best.trial
    sides = (
        (branch, side)
        for branch in counted
        for side in ("below", "above")
        if branch.kind in ("order", "kink", "epsilon")
    )
    yield Reached({_described(*side): side in search.reached for side in sides})


def _described(branch: Branch, side: str) -> str:
    bound = "the other operand" if branch.threshold is None else f"{branch.threshold:g}"
    return f"{branch.place}, {side} {bound}"
