"""The files of the form. Each is stored as soon as it is chosen, and the form then carries its id:
a browser forgets the chosen files when the form comes back with an error."""

import posixpath
from collections.abc import Iterable, Sequence

from starlette.datastructures import MultiDict

from parity.core.errors import Problem, SpecError, shown
from parity.spec.cases import Case

from ..access.scopes import Scope
from ..access.tokens import Caller
from ..context import Service
from ..errors import ApiError
from ..jobs.attachments import Files, checked_names, store_files
from ..jobs.data_files import code_among, named_files
from ..web.guard import check_may_attach
from ..web.multipart import File
from .responses import FILES


def as_fields(files: Files) -> list[tuple[str, str]]:
    return [("attached", f"{name} {upload_id}") for name, upload_id in files.items()]


def listed_files(posted: MultiDict) -> Files:
    """Those that the form had already. Raises `SpecError`."""
    kept = dict(each.rpartition(" ")[::2] for each in posted.getlist("attached"))
    return dict(zip(checked_names(kept), kept.values(), strict=True))


def with_chosen(service: Service, caller: Caller, posted: MultiDict, listed: Files) -> Files:
    """`listed`, and the files in the chooser. Raises `SpecError`."""
    chosen = [each for each in posted.getlist(FILES) if isinstance(each, File)]
    if chosen and not caller.scope.allows(Scope.SUBMIT):
        raise SpecError.at("", "Attaching a file takes a token with the scope submit.")
    new = [(_path_of(each.name, listed), each.content) for each in chosen]
    files = {**listed, **store_files(service, new)}
    checked_names(files)
    return files


def _path_of(name: str, listed: Files) -> str:
    """A browser leaves out the folder. Beside ops/norm.py, a new norm.py would never run."""
    alike = [path for path in listed if name in (path, posixpath.basename(path))]
    if alike[1:]:
        raise SpecError.at(
            "",
            f"{shown(name)} could replace {' or '.join(map(shown, alike))}, since a browser does "
            "not send its folder. Use `parity submit` for this job.",
        )
    return alike[0] if alike else name


def check_code_is_allowed(
    service: Service, caller: Caller, files: Files, cases: Sequence[Case]
) -> None:
    """Raises `SpecError`."""
    if code := code_among(files, cases):
        try:
            check_may_attach(service, caller)
        except ApiError as error:
            lead = f"{shown(code[0])} counts as code, since the spec does not name it as data."
            raise SpecError.at("", f"{lead} {error.detail}") from None


def pointing_to_chooser(
    problems: Iterable[Problem], cases: Sequence[Case], files: Files, *, code: bool, where: str
) -> list[Problem]:
    """Adds `where` to choose it to each problem of a missing file; of code, only with `code`."""
    missing = {
        local.field: name
        for local, name in named_files(cases).items()
        if name not in files and (code or not local.is_code)
    }
    return [
        Problem(each.field, f"Choose {shown(missing[each.field])} {where}. {each.message}")
        if each.field in missing
        else each
        for each in problems
    ]
