"""Parses a spec's bytes or text into plain data, within limits on size, nesting and aliases."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml
from pygments.lexers.data import JsonLexer
from pygments.token import Comment, Error

from parity.core.errors import SpecError, shown

# Far above real use: a pasted config.json with 21,000 class labels is 0.9 MB and 43,000 values.
MAX_BYTES = 2 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_MAX_EXPANDED = 2 * MAX_BYTES
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# In the indentation or after a key, where YAML would take it for part of a name.
_NO_BREAK_SPACE = re.compile(r'^[ -]*+(?:"?[\w.-]++"?: *+)?\xa0', re.MULTILINE)

_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads `1e-5` as a number, `010` as ten and dates as text, and refuses duplicate keys.

    ruamel.yaml cannot replace this. Its C parser rejects `{python: file.py:function}`, its Python
    parser rejects a tab after a key and is 10 times slower, and both read `off` as text.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise _duplicate_key(key.value, f" (line {key.start_mark.line + 1})")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Keep YAML 1.1's booleans (`yes`, `off`), nulls and merge keys, and replace its numbers.
_Loader.yaml_implicit_resolvers = {
    first: [r for r in resolvers if r[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    f"{_TAG}int", re.compile(r"^[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789")
)
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(
        r"^([-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
        r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"
    ),
    list("-+0123456789."),
)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(loader.construct_scalar(node)))


def read_documents(content: bytes | str) -> list[Any]:
    """The specs in a JSON or YAML text, which holds one, a list, or several YAML documents."""
    if len(content) > MAX_BYTES:
        raise SpecError.at(
            "", f"The spec is {len(content):,} bytes; the limit is {MAX_BYTES:,}. Split it."
        )
    text = (content if isinstance(content, str) else _decode(content)).lstrip("\ufeff")
    documents = [document for document in _parse(text) if document is not None]
    check_size(documents)
    specs = [s for each in documents for s in (each if isinstance(each, list) else [each])]
    if not specs:
        raise SpecError.at("", "The spec is empty. Name a model: `model: bert-attention`.")
    return specs


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        # Any 8-bit encoding could be meant, and a wrong guess would change `inputs.text`.
        raise SpecError.at(
            "", f"Line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def _parse(text: str) -> list[Any]:
    if found := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        message = (
            f"Line {line} has a no-break space, as text from a web page may. Retype its spaces."
        )
        raise SpecError.at("", message)
    if text.lstrip().startswith(("{", "[", "/")):
        try:
            return [json.loads(text, object_pairs_hook=_unique_keys)]
        except SpecError:
            raise
        except RecursionError:
            raise _too_deep() from None
        except ValueError:
            text = _without_comments(text)  # YAML reads the rest, such as a comma at the end.
    try:
        _check_expanded_size(text)
        return list(yaml.load_all(text, _Loader))
    except SpecError:
        raise
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML raises the last three for a tag that does not fit its value, as in `!!bool x`.
        raise SpecError.at("", f"This is not JSON or YAML: {shown(str(error))}.") from None


def _without_comments(text: str) -> str:
    """JSON without the comments that editors allow, on the same lines. YAML stays as it is."""
    tokens = [(kind, value) for _, kind, value in JsonLexer().get_tokens_unprocessed(text)]
    if any(kind is Error for kind, _ in tokens):
        return text
    return "".join("\n" * value.count("\n") if kind in Comment else value for kind, value in tokens)


def _check_expanded_size(text: str) -> None:
    """Apply the limits before anything is built, counting each alias at its expanded size."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            if anchor:
                sizes[anchor] = total - start
        total += sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise _too_deep()
        if total > 2 * MAX_VALUES:  # A key and its value are two events.
            raise _too_many()


def check_size(document: object) -> None:
    """Refuse data that is too deep or too large, refers to itself, or cannot be stored."""
    level: list[Any] = [document]
    values = characters = 0
    for _ in range(MAX_DEPTH + 1):
        values += len(level)
        texts = [each for each in level if isinstance(each, str)]
        characters += sum(map(len, texts))
        below: list[Any] = []
        for each in (each for each in level if not isinstance(each, str)):
            if isinstance(each, int | bytes):
                characters += each.bit_length() // 3 if isinstance(each, int) else len(each)
            elif isinstance(each, list | tuple | set | Mapping):
                below += [*each, *each.values()] if isinstance(each, Mapping) else each
                if values + len(below) > 2 * MAX_VALUES:
                    raise _too_many()
        if characters > _MAX_EXPANDED:
            limit = f"the limit of {_MAX_EXPANDED:,} characters"
            raise SpecError.at("", f"With its aliases expanded, the spec is over {limit}.")
        for text in filter(_NOT_TEXT.search, texts):
            raise SpecError.at("", f"{shown(text)} holds a character that is not text. Remove it.")
        if not (level := below):
            return
    raise _too_deep()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _duplicate_key(key)
        mapping[key] = value
    return mapping


def _duplicate_key(key: str, where: str = "") -> SpecError:
    return SpecError.at("", f"The key {shown(key)} is given twice{where}. Keep one.")


def _too_deep() -> SpecError:
    return SpecError.at("", f"The spec nests deeper than the limit of {MAX_DEPTH} levels.")


def _too_many() -> SpecError:
    return SpecError.at(
        "", f"With its aliases expanded, the spec is over the limit of {MAX_VALUES:,} values."
    )


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> SpecError:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    lines = text.splitlines()
    line = lines[number] if number < len(lines) else ""
    if "\t" in line[: len(line) - len(line.lstrip())]:
        fix = "Indent with spaces, not tabs."
    elif line.lstrip().startswith("```"):
        fix = "Remove the lines of backticks around the spec."
    else:
        fix = "Check its indentation, quotes and brackets."
    return SpecError.at(
        "", f"Line {number + 1} is not JSON or YAML ({error.problem}): {shown(line)}. {fix}"
    )
