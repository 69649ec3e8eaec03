"""Reaching a service's store from the test's own process."""

from parity_service.settings import Settings
from parity_service.startup import open_service

CALLBACK_SECRET = "whsec_c2l4dGVlbi1ieXRlcy1hbmQtc2l4dGVlbi1tb3JlISE="


def store_of(server):
    given = server.settings
    optional = {
        "database_url": given.get("database_url"),
        "secret_key": given.get("secret_key", []),
    }
    return open_service(Settings(data_dir=given["data_dir"], **optional))
