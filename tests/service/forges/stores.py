"""Reaching a service's store from the test's own process."""

from parity_service.settings import Settings
from parity_service.startup import open_service

CALLBACK_SECRET = "whsec_c2l4dGVlbi1ieXRlcy1hbmQtc2l4dGVlbi1tb3JlISE="


def store_of(server):
    url = server.settings.get("database_url")
    return open_service(Settings(data_dir=server.settings["data_dir"], database_url=url))
