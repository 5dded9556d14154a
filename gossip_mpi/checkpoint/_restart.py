"""Whether the job ends after a save, for `gossip-mpi run` to start it again on more hosts."""

from __future__ import annotations

import threading
from pathlib import Path

from gossip_mpi._job import fate, runtime
from gossip_mpi.checkpoint._together import decided

# Where the program has looked for its newest checkpoint. A save elsewhere it would not resume from.
resumes_from: set[Path] = set()


def is_due(what: str, directory: Path) -> bool:
    """Every rank calls this."""
    if not fate.directions().get("takes hosts"):
        return False

    def ask() -> bool:
        can_exit = threading.current_thread() is threading.main_thread()
        asks = runtime.rank() == 0 and can_exit and directory.resolve() in resumes_from
        return asks and fate.tell(fate.SAVED) == fate.RESTART

    return decided(what, ask, lambda answers: [answers[0]] * len(answers))
