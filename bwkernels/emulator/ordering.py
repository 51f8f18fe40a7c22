"""Happens-before: what each warp knows to be over, and how that knowledge travels.

An event is one asynchronous operation, or a warp's ordinary accesses between two of its signals.
Events are numbered, and a set of them is an int with one bit each. That serves as a vector clock
in which asynchronous operations, which finish in any order, need no thread of their own.

The lanes of a warp share one clock, so races between them are not found.
"""

from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import TYPE_CHECKING

from bwkernels.emulator.parser import Instruction

if TYPE_CHECKING:
    from bwkernels.emulator.warp import Warp

Event = int
EventSet = int
EVERYTHING: EventSet = -1
PREVIOUS_KERNEL: EventSet = 1  # Event 0.


class Scope(IntEnum):
    CTA = 0
    CLUSTER = 1
    GPU = 2


class Space(IntEnum):
    """Fences can be restricted to a state space, so each event stays within one."""

    OTHER = 0
    GLOBAL = 1
    SHARED = 2
    REMOTE_SHARED = 3


class Proxy(Enum):
    GENERIC = "generic"
    ASYNC = "async"  # TMA, wgmma and cluster launch control.
    TENSOR = "tcgen05"  # In shared memory this is the async proxy too.


class Events:
    """Numbers the events of a launch."""

    def __init__(self) -> None:
        self._count = 0
        self.in_space = [0] * len(Space)
        self.consumed: EventSet = 0  # See Clock.feed_tensor_core.

    def new(self, space: Space = Space.OTHER) -> Event:
        self._count += 1
        if space:
            self.in_space[space] |= 1 << self._count
        return self._count

    @property
    def shared(self) -> EventSet:
        return self.in_space[Space.SHARED] | self.in_space[Space.REMOTE_SHARED]


@dataclass(slots=True, eq=False)
class Access:
    warp: "Warp"
    site: Instruction
    event: Event
    proxy: Proxy
    writes: bool
    strong: bool = False  # Atomic, relaxed or volatile: two such accesses do not race.

    def follows(self, earlier: "Access") -> bool:
        return self.warp.clock.missing_order(earlier, self) is None

    def __str__(self) -> str:
        return f"{self.warp}, {self.site}"


@dataclass(slots=True)
class Message:
    """What signals have left in a barrier or an atomic variable for those who observe it."""

    heard: EventSet = 0
    proxied: EventSet = 0
    offered: EventSet = 0
    released: dict[object, EventSet] = field(default_factory=dict)  # To a CTA, cluster or grid.

    def copy(self) -> "Message":
        return Message(self.heard, self.proxied, self.offered, self.released.copy())

    def add(self, other: "Message") -> None:
        self.heard |= other.heard
        self.proxied |= other.proxied
        self.offered |= other.offered
        for audience, events in other.released.items():
            self.released[audience] = self.released.get(audience, 0) | events


class Clock:
    """The events that are over from one warp's point of view, in several senses of "over"."""

    def __init__(self, warp: "Warp") -> None:
        self._warp = warp
        self._events = warp.grid.events
        self._strict = warp.grid.strict
        self._audiences = (warp.cta, warp.cta.cluster, warp.grid)
        self._open: dict[Space, Event] = {}
        # Earlier in execution order, which even relaxed signals carry.
        self.heard: EventSet = 1 << warp.cta.started
        # Proven kernels load weights early, which is safe only if the previous kernel spares them.
        if not (self._strict and warp.grid.launch.overlaps_previous):
            self.heard |= PREVIOUS_KERNEL
        # Earlier in the memory model: its own accesses, and those released and then acquired.
        self.seen: EventSet = 0
        # Generic accesses that a proxy fence has followed, and those with only its releasing half.
        self.proxied: EventSet = 0
        self.offered: EventSet = 0
        # Heard before the last tcgen05.fence::after_thread_sync.
        self.tensor_fenced: EventSet = 0
        # Its own tcgen05 loads and stores that it has waited for.
        self.tensor_waited: EventSet = 0
        # Its own MMAs, copies and commits, which run in the order of their issue.
        self.tensor_pipeline: EventSet = 0
        self.mbarrier_inits: EventSet = 0
        self.remote: EventSet = 0  # Its own accesses to the shared memory of other CTAs.
        # By scope: what fences have released for later relaxed signals to carry, and what
        # relaxed waits have brought for a later fence to acquire.
        self._released = [0] * len(Scope)
        self._acquirable = [0] * len(Scope)

    def current(self, space: Space) -> Event:
        """The event that an ordinary access made now belongs to."""
        if space not in self._open:
            self._open[space] = self._events.new(space)
            self.learn(1 << self._open[space])
            if space is Space.REMOTE_SHARED:
                self.remote |= 1 << self._open[space]
        return self._open[space]

    def learn(self, events: EventSet) -> None:
        self.heard |= events
        self.seen |= events

    def signal(self, scope: Scope, *, release: bool) -> Message:
        """What an arrival or a strong write made now carries."""
        self._open.clear()
        self._warp.polls.clear()
        released: dict[object, EventSet] = {
            self._audiences[level]: self.seen if release else self._released[level]
            for level in range(scope + 1)
        }
        return Message(self.heard, self.proxied, self.offered, released)

    def completion(self, events: EventSet) -> Message:
        """What the barrier gets when asynchronous operations issued now are over."""
        self._open.clear()
        released: dict[object, EventSet] = dict.fromkeys(self._audiences[: Scope.GPU], events)
        return Message(self.heard | events, self.proxied, self.offered, released)

    def observe(self, message: Message, scope: Scope, *, acquire: bool) -> None:
        self.heard |= message.heard
        self.proxied |= message.proxied
        self.offered |= message.offered
        for level in range(scope + 1):
            if events := message.released.get(self._audiences[level]):
                if acquire:
                    self.seen |= events
                else:
                    self._acquirable[level] |= events

    def release_fence(self, scope: Scope, only: EventSet = EVERYTHING) -> None:
        self._open.clear()
        events = self.seen & only
        for level in range(scope + 1):
            self._released[level] |= events

    def acquire_fence(self, scope: Scope, only: EventSet = EVERYTHING) -> None:
        for level in range(scope + 1):
            self.seen |= self._acquirable[level] & only

    def proxy_fence(self, only: EventSet) -> None:
        self._open.clear()
        self.proxied |= self.seen & only

    def feed_tensor_core(self) -> None:
        """Proven kernels let TMA overwrite, with no proxy fence, what they have loaded from shared
        memory and passed on to the tensor core: those loads have evidently finished.
        """
        if not self._strict and Space.SHARED in self._open:
            self._events.consumed |= 1 << self._open.pop(Space.SHARED)

    def missing_order(self, earlier: Access, access: Access) -> str | None:
        """Why `access`, made now, is not ordered after `earlier`; None if it is."""
        event = earlier.event
        if access.proxy is Proxy.TENSOR and earlier.proxy is Proxy.TENSOR:
            pipelined = self.tensor_pipeline >> event & self.tensor_pipeline >> access.event
            if (pipelined | self.tensor_waited >> event) & 1:
                return None
        if not self.heard >> event & 1:
            return self._why_not_heard(earlier)
        if earlier.proxy is Proxy.GENERIC:
            return self._missing_acquire(earlier) or self._missing_proxy_fence(earlier, access)
        if access.proxy is Proxy.TENSOR:
            return self._missing_tensor_fence(earlier)
        # A finished read needs nothing more, nor does a write that is asynchronously replaced.
        if earlier.writes and (access.proxy is Proxy.GENERIC or not access.writes):
            return self._missing_acquire(earlier)
        return None

    def _why_not_heard(self, earlier: Access) -> str:
        if earlier.proxy is Proxy.GENERIC:
            return "nothing orders them"
        if earlier.proxy is Proxy.TENSOR and self._strict:
            return (
                "nothing waits for the earlier one to complete (tcgen05.commit, or "
                "tcgen05.wait and then tcgen05.fence::before_thread_sync)"
            )
        return "nothing waits for the earlier, asynchronous one to complete"

    def _missing_acquire(self, earlier: Access) -> str | None:
        if self.seen >> earlier.event & 1:
            return None
        return "the signals between them lack a release or an acquire of enough scope"

    def _missing_proxy_fence(self, earlier: Access, access: Access) -> str | None:
        if access.proxy is Proxy.GENERIC or self.proxied >> earlier.event & 1:
            return None
        if not earlier.writes and self._events.consumed >> earlier.event & 1:
            return None
        return "no fence.proxy.async lies between the generic and the async proxy"

    def _missing_tensor_fence(self, earlier: Access) -> str | None:
        if not self._strict or self.tensor_fenced >> earlier.event & 1:
            return None
        # An acquiring wait is enough for what TMA wrote, but not for other tcgen05 work.
        if earlier.proxy is not Proxy.TENSOR and self.seen >> earlier.event & 1:
            return None
        return "no tcgen05.fence::after_thread_sync follows the wait"
