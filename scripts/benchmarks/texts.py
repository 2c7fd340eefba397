"""Real text that every machine has."""

import re
from pathlib import Path
from pydoc_data.topics import topics


def manual() -> str:
    """The running prose of Python's language reference, each paragraph once."""
    paragraphs = (text for name in sorted(topics) for text in topics[name].split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(text.split()) for text in paragraphs if re.match(r"[A-Z].*\n[a-z]", text))
    )


def licence() -> str:
    return " ".join((Path(__file__).resolve().parents[2] / "LICENSE").read_text().split())
