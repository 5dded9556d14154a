"""The error that the library raises when ranks cannot work together."""


class GossipError(RuntimeError):
    """Ranks disagree, one has left or timed out, or a value is not finite."""


class Interrupted(BaseException):
    """A rank has died, and what was being done must start again. It never reaches the user."""

    # Whether a numbered call ended with it, as that call then does on all ranks.
    in_a_call = False
