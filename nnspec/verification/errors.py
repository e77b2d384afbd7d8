"""The verifier's error type."""


class UnsupportedClaimError(Exception):
    """The verifier does not support the network or the claim. The message is the reason that users see."""
