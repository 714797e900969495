"""botocore's descriptions of the APIs, less what the watchdog never uses. Importing this imports botocore.

Left whole, they are half of the daemon's memory, and building 17 EC2 clients delays the first reading.
Only prose and unused operations go. Every shape stays, so requests and replies are handled as ever, and
a botocore that keeps its files in another way gets them whole.
"""

import gzip
import json
import re
from pathlib import Path
from typing import Any

from botocore.loaders import JSONFileLoader, Loader

# A client builds a method for each operation, and EC2 has over 700.
_EC2_OPERATIONS = re.compile(r"(Cancel|Describe|Stop|Terminate)(Instance|NatGateway|Region|Spot)")


class _LeanFiles(JSONFileLoader):
    def load_file(self, file_path: str) -> Any:
        packed = Path(f"{file_path}.json.gz")
        if packed.name != "service-2.json.gz" or not packed.is_file():
            return super().load_file(file_path)
        model = json.loads(gzip.decompress(packed.read_bytes()), object_hook=_undocumented)
        if packed.parent.parent.name == "ec2":
            model["operations"] = {name: op for name, op in model["operations"].items() if _EC2_OPERATIONS.match(name)}
        return model


def _undocumented(entry: dict[str, Any]) -> dict[str, Any]:
    if isinstance(entry.get("documentation"), str):
        entry["documentation"] = ""
    return entry


LOADER = Loader(file_loader=_LeanFiles())  # One for all sessions, or each would keep its own copy.
