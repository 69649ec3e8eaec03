"""The `parity` command.

Commands import what they need inside their functions, so that `parity --help` stays instant.
"""

import io
import sys
import traceback
from typing import Annotated

import typer

import parity
from parity.core.errors import Refusal, SpecError

from ..errors import ApiError, SetupError
from . import accept, models, record, repositories, repro, run, serve, submit, tokens, upkeep
from .status import ExitStatus


def _show_version(asked: bool) -> None:
    if asked:
        print(f"parity {parity.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Is the faster implementation still the same model? If not, where and why?

    Exit status: 0 pass, 1 fail, 2 bad usage or spec, 3 error or inconclusive.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        name="parity",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    everyday = (run.run, submit.submit, models.models, serve.serve, serve.worker)
    maintenance = (upkeep.doctor, upkeep.backup, upkeep.restore, upkeep.prune)
    for command in (*everyday, accept.accept, record.record, repro.repro, *maintenance):
        app.command()(command)
    app.add_typer(repositories.repositories, name="repo")
    app.add_typer(tokens.tokens, name="token")
    return app


def main() -> None:
    # Names come from users. If the locale cannot encode one, still print the report.
    if isinstance(sys.stdout, io.TextIOWrapper):
        ascii_only = sys.stdout.encoding == "ascii"
        sys.stdout.reconfigure(encoding="utf-8" if ascii_only else None, errors="replace")
    try:
        build_app()(prog_name="parity")
    except (SpecError, SetupError) as error:
        _fail(ExitStatus.USAGE, str(error))
    except (Refusal, ApiError, OSError) as error:
        _fail(ExitStatus.ERROR, str(error))
    except Exception:
        # Python would exit with 1, which here means that the verdict is `fail`.
        traceback.print_exc()
        sys.exit(ExitStatus.ERROR)


def _fail(status: ExitStatus, message: str) -> None:
    print(f"error: {message}".replace("\n", "\nerror: "), file=sys.stderr)
    sys.exit(status)
