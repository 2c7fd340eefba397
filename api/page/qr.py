"""The link that opens the page on a phone."""

from urllib.parse import quote

import segno


def with_key(url: str, api_key: str | None) -> str:
    """A browser never sends what follows the #."""
    return f"{url}/#key={quote(api_key, safe='')}" if api_key else f"{url}/"


def modules_of(link: str) -> list[str]:
    """A row of ones and zeros for each of the code's. None, if a key is too long for any code."""
    try:
        return ["".join(map(str, row)) for row in segno.make_qr(link).matrix]
    except segno.DataOverflowError:
        return []
