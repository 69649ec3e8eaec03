"""Run as a script by any environment's Python: lends it our packages, then serves requests.

Only the standard library can be imported until the import hook is in place.
"""

import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection


class _Lender:
    def __init__(self, origins: "dict[str, str]") -> None:
        self.origins = origins

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        origin = self.origins.get(name)
        return importlib.util.spec_from_file_location(name, origin) if origin else None


def main() -> None:
    connection, lent = Connection(int(sys.argv[1])), json.loads(sys.argv[2])
    origins = lent["origins"]
    advice = "It needs torch and the model's own libraries."
    if list(sys.version_info[:2]) != lent["version"]:
        # Part of pydantic is compiled for one version of Python.
        origins = {name: origins[name] for name in ("parity", "platformdirs")}
        advice = "It needs Python 3.11 or later, torch, pydantic and the model's own libraries."
    sys.meta_path.insert(0, _Lender(origins))
    try:
        from parity.sides.process.host import serve
    except (ImportError, SyntaxError) as error:
        failure = {"kind": "Refusal", "message": f"{error}. {advice}"}
        connection.send_bytes(json.dumps({"error": failure}).encode())
        return
    serve(connection)


if __name__ == "__main__":
    main()
