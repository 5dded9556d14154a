"""What the stepper asks of a *way*, which decides when messages leave and are mixed in."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._step import drift, survey
from gossip_mpi._step.arithmetic import Arithmetic
from gossip_mpi._step.method import Change
from gossip_mpi._step.plan import Plan
from gossip_mpi._step.wiring import Wiring


class Outcome(NamedTuple):
    """What the rule's part of a step leaves for the end of that step."""

    # Whether this agent has ignored its gradients.
    idle: bool
    # The passes that have updated the parameters, if any have.
    arithmetic: Arithmetic | None = None
    # Buckets of the next message that are not finite. The step that wrote them still counts.
    unsent: tuple[Exchange, list[Bucket]] | None = None
    # Whether ranks that should be equal have been found to differ.
    unequal: bool = False


class Way(ABC):
    """A step is `begin`, the local update, `mix` if the step mixes, and `end`."""

    def __init__(self, wiring: Wiring, follow_parameters: Callable[[], None]) -> None:
        """`follow_parameters` reconfigures the stepper if the set of parameters has changed."""
        self._wiring, self._follow_parameters = wiring, follow_parameters

    def start(self) -> None:  # noqa: B027
        """Runs once, when all ranks have built the optimizer or taken up this way."""

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        """Inside, a backward pass sends nothing."""
        return contextlib.nullcontext()

    def flush(self) -> None:  # noqa: B027
        """Waits until the messages in flight have arrived. They are mixed in when they are due."""

    def begin(self) -> None:  # noqa: B027
        pass

    def offer(self, *, idle: bool) -> None:
        """Runs once in a step, while the gradients are still this rank's own."""
        wiring, agent = self._wiring, self._wiring.state.agent
        if agent.size > 1 and wiring.method.surveys and survey.is_due(agent.step):
            survey.offer(wiring.state, wiring.team, idle=idle)

    def renew_correction(self) -> None:
        """Runs between two steps, after `end`."""
        drift.renew(self._wiring)

    @abstractmethod
    def mix(self, *, idle: bool) -> Callable[[], Outcome]:
        """Sends what this step still has to send, and returns the function that mixes it in.

        The two are apart so that the simulator can send for all its agents first.
        """

    @abstractmethod
    def end(self, outcome: Outcome) -> None:
        """Runs once the step has been counted."""

    @abstractmethod
    def drain(self, change: Change) -> None:
        """Mixes in or gives up what is in flight, before the connection is dropped."""

    def _finish_the_rest(self, plan: Plan, exchange: Exchange, arithmetic: Arithmetic) -> None:
        """A rule that reads the gradients also runs on the fragments that have stayed here."""
        for fragment in plan.layout.fragments if self._wiring.method.reads_gradients else ():
            if fragment is not exchange.fragment:
                arithmetic.finish_alone(fragment)
