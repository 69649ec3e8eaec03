"""`parity token`."""

import sys
from typing import Annotated

import typer

from ..access.scopes import Scope
from .options import DataDir, service_at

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

    database = service_at(data_dir).database
    print(create_token(database, name, scope))
    print(f"Only its digest is kept, in {database.name}: copy it now.", file=sys.stderr)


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

    revoke_token(service_at(data_dir, create=False).database, name)
