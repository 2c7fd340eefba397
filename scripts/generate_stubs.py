"""Generate the gRPC stubs in networking/wire from proto/. With --check, fail if the committed ones are stale."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "networking/wire"


def generate() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        # Mapping proto/ onto the package's path makes the stubs import each other by their full names.
        arguments = [
            f"-I{PACKAGE}={ROOT / 'proto'}",
            *(f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")),
        ]
        if protoc.main(["protoc", *arguments, *map(str, sorted(ROOT.glob("proto/*.proto")))]):
            sys.exit("protoc failed")
        return {file.name: file.read_text() for file in Path(out, PACKAGE).iterdir()}


def main() -> None:
    fresh = generate()
    committed = {file.name: file.read_text() for file in (ROOT / PACKAGE).glob("*_pb2*")}
    if "--check" in sys.argv[1:]:
        sys.exit(
            None if fresh == committed else "The gRPC stubs are stale. Run: .venv/bin/python scripts/generate_stubs.py"
        )
    for name in committed:
        (ROOT / PACKAGE / name).unlink()
    for name, text in fresh.items():
        (ROOT / PACKAGE / name).write_text(text)


if __name__ == "__main__":
    main()
