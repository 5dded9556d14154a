"""The error that the library raises when ranks cannot work together."""

# In a job that survives, mpiexec can return 0 although all ranks died, so they say if they did not.
FINISHED = "gossip_mpi: all survivors have finished"
# After these words `gossip-mpi run` ends an mpiexec that does not end by itself.
ABORTING = "gossip_mpi: stopping all ranks"


class GossipError(RuntimeError):
    """Ranks disagree, one has left or timed out, or a value is not finite."""


class Interrupted(BaseException):
    """A rank has died, and what was being done must start again. It never reaches the user."""

    # Whether a numbered call ended with it, as that call then does on all ranks.
    in_a_call = False
