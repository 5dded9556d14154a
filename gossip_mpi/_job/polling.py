"""The two loops that poll MPI: a rank's waits, and its progress thread."""

import logging
import math
import time
from collections.abc import Callable

from gossip_mpi._job.place import Place
from gossip_mpi._job.recovery import Recovery
from gossip_mpi._job.watchdog import Watchdog
from gossip_mpi._transport import pace
from gossip_mpi._transport.channel import Activity, Channel, Task, Transfer

log = logging.getLogger("gossip_mpi")

WARN_SECONDS = 60.0
_FIRST_PROBE_SECONDS = 0.5
_LONGEST_PROBE_GAP = 3.0
_SPIN_SECONDS = 50e-6


class Poller:
    def __init__(self, place: Place, watchdog: Watchdog, recovery: Recovery) -> None:
        self._place, self._watchdog, self._recovery = place, watchdog, recovery

    def poll(self) -> bool:
        """Polls the transfers once, and returns whether any made progress."""
        place, moved = self._place, False
        with place.progress.lock, place.progress.guard():
            while place.to_close:
                Channel.close(*place.to_close.popleft())
            if not place.progress.fault:
                self._watchdog.listen()
                moved = place.progress.poll()
        return place.progress.compute() or moved

    def block(
        self,
        activity: Activity,
        items: list[Transfer | Task],
        meanwhile: Callable[[], object] | None,
    ) -> None:
        """Polls until the items are done, or their channel is closed."""
        place = self._place
        began = last_moved = time.monotonic()
        probe_at, warn_at, deadline = _FIRST_PROBE_SECONDS, WARN_SECONDS, place.timeout
        # A wait that includes a large transfer polls only as often as the link's speed needs.
        bulk = any(isinstance(item, Transfer) and item.bulk_bytes for item in items)
        while True:
            moved = self.poll()
            if all(item.done for item in items) or any(item.channel.closed for item in items):
                return
            if self._recovery.heal():
                began, probe_at = time.monotonic(), _FIRST_PROBE_SECONDS
                continue
            if meanwhile:
                meanwhile()
            now = time.monotonic()
            waited = now - began
            if waited < _LONGEST_PROBE_GAP:
                # While messages keep coming, the link is only slow. Probes would add to its load.
                quiet_from = place.progress.last_done_at - began
                probe_at = max(probe_at, quiet_from + _FIRST_PROBE_SECONDS)
            if waited > min(probe_at, warn_at, deadline):
                with place.progress.lock:
                    transfers = place.blocking(items)
                    self._watchdog.probe(activity, transfers)
                probe_at = waited + min(waited, _LONGEST_PROBE_GAP)
                awaited = sorted({transfer.route.peer for transfer in transfers})
                lately = max(began, now - _LONGEST_PROBE_GAP - 1)
                silent = [peer for peer in awaited if self._watchdog.held_up[peer] < lately]
                if not silent and waited > deadline == place.timeout:
                    # The peers are waiting too. Let the rank that waits for the culprit fail first.
                    deadline += _LONGEST_PROBE_GAP
                peers = ", ".join(str(place.first_number(peer)) for peer in (silent or awaited)[:8])
                stuck = f"rank {place.first_number(place.rank)} has waited {waited:.0f} s"
                stuck += f" in {activity.what} for rank {peers}"
                if waited > deadline:
                    items[0].channel.close(
                        f"{stuck}, which is slow, frozen or cut off. If it needs longer, raise "
                        "`timeout` in gm.init()."
                    )
                elif waited > warn_at:
                    log.warning("%s; it gives up after %.0f s", stuck, place.timeout)
                    warn_at = math.inf
            last_moved = now if moved else last_moved
            with place.progress.lock:
                bulk = bulk or any(transfer.bulk_bytes for transfer in place.blocking(items))
            patience = place.progress.patience(now) if bulk else 0
            if patience > pace.LONGEST_PAUSE / 2 or now - last_moved > _SPIN_SECONDS:
                # MPI's own waits spin, which starves compute where ranks outnumber cores.
                time.sleep(max(patience, pace.pause(now - last_moved)))

    def drive(self) -> None:
        """The progress thread, which polls while the rank computes."""
        place = self._place
        progress, last_moved = place.progress, time.monotonic()
        while not place.left:
            # A rank that waits polls by itself.
            if place.waiting and progress.needs_polls:
                time.sleep(max(2 * progress.patience(time.monotonic()), pace.LONGEST_PAUSE))
                continue
            progress.has_work.clear()
            moved, now = self.poll(), time.monotonic()
            last_moved = now if moved else last_moved
            patience = progress.patience(now)
            pause = pace.pause(now - last_moved) if progress.needs_polls else pace.IDLE_PAUSE
            if pause > max(patience, pace.LONGEST_PAUSE):
                if progress.has_work.wait(pause):
                    last_moved = time.monotonic()
            elif not moved or patience > pace.LONGEST_PAUSE / 2:
                time.sleep(max(patience, pause, progress.pace.least_pause))
