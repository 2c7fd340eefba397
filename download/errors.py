"""Every message gives the cause and the remedy."""


class DownloadError(Exception):
    pass


class BadNameError(DownloadError):
    """The text cannot be a model's name."""


class NotFoundError(DownloadError):
    """The model is neither on this machine nor anywhere it may be fetched from."""


class MissingFileError(NotFoundError):
    """The model's folder lacks a file."""


class DamagedFileError(DownloadError):
    """A file cannot be read, or is not what its name says."""


class TransferError(DownloadError):
    """A download failed; trying again later may work."""


class PassingError(TransferError):
    """Trying again in a moment may work."""

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s  # that the server asked for


class NoRangesError(TransferError):
    """The server sends only whole files."""


class DiskError(TransferError):
    """What arrives cannot be stored, from any source."""
