"""`parity token`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ..access.scopes import Scope
from .options import DataDir, service_at

if TYPE_CHECKING:
    from ..store.database import Database

tokens = typer.Typer(help="Make, list and revoke API tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="Who or what uses it.")]


@tokens.command()
def create(
    name: Name,
    scope: Annotated[
        Scope, typer.Option(case_sensitive=False, help="Each includes those before it.")
    ] = Scope.SUBMIT,
    data_dir: DataDir = None,
) -> None:
    """Print a new token. From the first one on, every request needs a token."""
    from ..access.tokens import create_token

    database = service_at(data_dir, same_port=True).database
    print(create_token(database, name, scope))
    print(f"Only its digest is kept, in {database.name}: copy it now.", file=sys.stderr)
    _say_where_it_applies(database)


@tokens.command("list")
def list_(data_dir: DataDir = None) -> None:
    """List the tokens by name."""
    from ..access.tokens import list_tokens

    for token in list_tokens(service_at(data_dir, create=False).database):
        revoked = f"  revoked {token.revoked_at:%Y-%m-%d}" if token.revoked_at else ""
        print(f"{token.name:<24} {token.scope:<7} made {token.created_at:%Y-%m-%d}{revoked}")


@tokens.command()
def revoke(name: Name, data_dir: DataDir = None) -> None:
    """Stop a token, and the dashboard sessions opened with it, from working."""
    from ..access.tokens import revoke_token

    database = service_at(data_dir, create=False, same_port=True).database
    revoke_token(database, name)
    _say_where_it_applies(database)


def _say_where_it_applies(database: "Database") -> None:
    from .running import running_services

    running = running_services(database)
    lines = [f"This applies at once to {each}." for each in running if each.uses_database] or [
        f"warning: This does not apply to {each}, which was not found to use this database."
        for each in running
    ]
    later = f"It applies to any service that is started on {database.name}, and to no other."
    print(*lines or [later], sep="\n", file=sys.stderr)
