"""The sizes worth trying, and the simple rule, if any fits, for those at which it fails."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from parity.comparison.trial import NotApplicable

#: Each list is tried in order, for the first size that is valid and affordable: one past the usual
#: blocks; and past the largest ones, with a remainder that is worth a block.
PAST_A_BLOCK = (129, 65, 33, 17)
LONG = (4353, 2177, 1089, 545, 289)
#: With `effort: thorough`: each side of the usual blocks, and past what a CUDA grid's axis holds.
MORE = (2, 31, 32, 33, 63, 64, 65, 127, 128, 255, 256, 257, 1023, 1025, 8193, 2**16 + 1)
_POWERS = [2**power for power in range(14)]


def _rules() -> Iterator[tuple[str, Callable[[int], bool]]]:
    yield "is odd", lambda size: size % 2 == 1
    for block in _POWERS[2:]:

        def has_tail(size: int, block: int = block) -> bool:
            return size % block != 0

        def has_block_and_tail(size: int, block: int = block) -> bool:
            return size > block and size % block != 0

        yield f"is not a multiple of {block}", has_tail
        yield f"is above {block} and not a multiple of it", has_block_and_tail
    yield "is not a power of two", lambda size: size not in _POWERS


def rule_for(fails_at: Callable[[int], bool], *, failing: int, given: int) -> str | None:
    """`fails_at` may raise `NotApplicable`. The size that was `given` passes."""
    seen = {failing: True, given: False}
    # Each power of two, and the size midway to the next, which is a multiple of the one before.
    ladder = [size for power in _POWERS for size in (power, power * 3 // 2)]
    for size in (size for size in dict.fromkeys(ladder) if size <= 2 * max(failing, given)):
        with suppress(NotApplicable):
            seen[size] = seen[size] if size in seen else fails_at(size)
    failed, passed = ([size for size in seen if seen[size] is side] for side in (True, False))
    if passed == [given] and len(failed) > 3:
        return f"is not {given}"
    above = min(failed) > max(passed) and len(failed) > 1
    if above or max(failed) < min(passed):
        low, high = (max(passed), min(failed)) if above else (max(failed), min(passed))
        while high - low > 1:
            middle = (low + high) // 2
            try:
                low, high = (low, middle) if fails_at(middle) == above else (middle, high)
            except NotApplicable:
                break
        return f"is above {low}" if above else "is 1" if high == 2 else f"is below {high}"
    # A kernel that is wrong at other sizes is often right at 1, where little can go wrong.
    fitting = (
        text for text, rule in _rules() if all(rule(n) == seen[n] for n in seen if n > 1 or seen[n])
    )
    return next(fitting, None)
