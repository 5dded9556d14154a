"""Lightning, with gossip in place of DistributedDataParallel."""

from gossip_mpi.lightning._strategy import GossipStrategy

__all__ = ["GossipStrategy"]
