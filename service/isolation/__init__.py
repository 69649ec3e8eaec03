"""Runs cases in a process of their own, so that a crash, a hang or a global patch ends with it.

    supervisor  -- asks -->  warm parent  -- forks -->  child
    (no torch)               (imports only)             (runs the engine)

The warm parent has torch imported already, so a child starts in milliseconds. Nothing here uses
the database, so `parity run` and the worker can both use it.
"""

#: Tells an idle worker's spare process to warm itself up before its request arrives.
WARM_UP = b"r"
