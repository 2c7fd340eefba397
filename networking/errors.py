"""Every message gives the cause and the remedy."""


class NetworkError(Exception):
    pass


class PairingError(NetworkError):
    pass
