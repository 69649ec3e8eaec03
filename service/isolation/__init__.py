"""Runs cases in a process of their own, so that a crash, a hang or a global patch ends with it.

    supervisor  -- asks -->  warm parent  -- forks -->  child
    (no torch)               (imports only)             (runs the engine)

Nothing here knows of the database: `parity run` uses it as a worker does.
"""

#: Sent before the request, to a process that waits as a spare on an idle worker.
REHEARSE = b"r"
