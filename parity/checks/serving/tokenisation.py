"""Whether a server makes the reference's tokens of a prompt. Sending ids would hide that."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from parity.core.errors import shown
from parity.report.figures import plural
from parity.sides.server.replies import Completion
from parity.sides.server.runner import ServerRunner

# Where tokenizers that were converted tend to differ.
_AWKWARD = (
    "It's 1234567.89, isn't it?",
    " def f(x):\n\n    return x  # two\tspaces \n",
    "Naïve café, 東京, Привет 🙂",
)


class Difference(NamedTuple):
    #: `first-token`, `tokenisation` or `truncation`.
    kind: str
    cause: str
    evidence: str


def in_token_ids(completions: Iterable[Completion]) -> Difference | None:
    for each in completions:
        if each.counted != (sent := len(each.prompt)):
            evidence = f"it ran {plural(each.counted, 'token')} for a prompt of {sent} ids"
            if each.counted > sent:
                return Difference("first-token", "it adds a token of its own to a prompt", evidence)
            return Difference("truncation", "it cuts a prompt short without an error", evidence)
    return None


def in_text(server: ServerRunner, tokenizer: Any, texts: Iterable[str]) -> Difference | None:
    counts = []
    for text in (*texts, *_AWKWARD):
        ours, counted = tokenizer(text, verbose=False)["input_ids"], server.count_tokens(text)
        theirs = server.tokenize(text)
        # Completions are what counts, and they may add a first token that the other route does not.
        if theirs is not None and counted in (len(theirs), None) and theirs != ours:
            return _between(ours, theirs, text, tokenizer)
        counts += [] if counted is None else [(counted - len(ours), text)]
    if not (wrong := [(more, text) for more, text in counts if more]):
        return None
    more, text = wrong[0]
    evidence = (
        f"it makes {plural(abs(more), 'token')} {'more' if more > 0 else 'fewer'} of {shown(text)}"
    )
    if abs(more) == 1 and all(each == more for each, _ in counts):
        return Difference("first-token", _first_token(more > 0), f"{evidence}, and of every text")
    return Difference("tokenisation", "it tokenises text differently", evidence)


def _first_token(added: bool) -> str:
    return "it adds a first token to text" if added else "it leaves out the first token of text"


def _between(ours: list[int], theirs: list[int], text: str, tokenizer: Any) -> Difference:
    at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    at = min(len(ours), len(theirs)) if at is None else at
    found, wanted = ([tokenizer.decode([t]) for t in ids[at : at + 3]] for ids in (theirs, ours))
    evidence = f"in {shown(text)}, it has {found} from token {at}, and the reference {wanted}"
    if theirs[1:] == ours or ours[1:] == theirs:
        return Difference("first-token", _first_token(len(theirs) > len(ours)), evidence)
    if theirs[1:] == ours[1:] and {ours[0], theirs[0]} & set(tokenizer.all_special_ids):
        return Difference("first-token", "it starts text with another token", evidence)
    return Difference("tokenisation", "it tokenises text differently", evidence)
