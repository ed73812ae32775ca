"""A fake clock, processes that can be frozen or killed, and lines that can be slow or cut."""

import heapq
from math import inf

CLOSED = object()


class Kernel:
    def __init__(self, rng, story=None):
        self.rng, self.story, self.now = rng, story, 0.0
        self.cut_until = {}  # by host
        self.splits = []  # each has the hosts of one side, and when it heals
        self._queue, self._count = [], 0

    def at(self, moment, action, *arguments):
        if moment < inf:
            self._count += 1
            heapq.heappush(self._queue, (moment, self._count, action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def heals_at(self, one, other):
        """From when the two hosts reach each other."""
        if one == other or not (self.cut_until or self.splits):
            return 0
        apart = (until for side, until in self.splits if (one in side) != (other in side))
        return max(self.cut_until.get(one, 0), self.cut_until.get(other, 0), *apart)

    def run(self, until):
        """False if things were still happening then."""
        while self._queue:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            if self.now > until:
                return False
            action(*arguments)
        return True

    def tell(self, who, what, *more):
        if self.story is not None:
            self.story.append(f"{self.now:9.3f}  {who!s:14} {' '.join(map(str, (what, *more)))}")


class Process:
    """As in the real loop, its clock stands while it is frozen."""

    def __init__(self, kernel, name, host):
        self.kernel, self.name, self.host = kernel, name, host
        self.is_alive, self.lines = True, []
        self.twins = []  # other parts of the same process
        self._inbox, self._thaws_at, self.lag, self._wakes_at = [], 0.0, 0.0, inf

    def __str__(self):
        return self.name

    @property
    def is_frozen(self):
        return self.kernel.now < self._thaws_at

    def step(self, now, events):
        """Returns its next deadline."""
        raise NotImplementedError

    def post(self, *event):
        self._inbox.append(event)
        self._wake_at(self.kernel.now)

    def freeze(self, seconds):
        for part in (self, *self.twins):
            if not part.is_frozen:
                part._thaws_at, part.lag = self.kernel.now + seconds, part.lag + seconds
                part._wakes_at = inf
                part._wake_at(part._thaws_at)

    def exit(self):
        if self.is_alive:
            self.is_alive = False
            for line in self.lines:
                line.close(self)

    def _wake_at(self, moment):
        moment = max(moment, self._thaws_at)
        if moment < self._wakes_at:
            self._wakes_at = moment
            self.kernel.at(moment, self._wake, moment)

    def _wake(self, moment):
        if moment == self._wakes_at and self.is_alive:
            events, self._inbox, self._wakes_at = self._inbox, [], inf
            deadline = self.step(moment - self.lag + 1e-9, events)
            self._wake_at(max(deadline + self.lag, moment + 1e-6))


class Connection:
    """A stream between two processes: in order, late at times, and held up while a host is cut."""

    def __init__(self, one, other):
        self.kernel, self.ends = one.kernel, {one: other, other: one}
        self._is_remote = one.host != other.host
        self._latest = dict.fromkeys(self.ends, 0.0)
        one.lines.append(self), other.lines.append(self)

    def send(self, sender, message):
        if sender not in self._latest:
            return
        kernel, receiver = self.kernel, self.ends[sender]
        moment = kernel.now + kernel.rng.random() ** 4 * (0.1 if self._is_remote else 0.002)
        moment = max(moment, kernel.heals_at(sender.host, receiver.host))
        self._latest[sender] = moment = max(moment, self._latest[sender])
        kernel.at(moment, self._arrive, receiver, message)

    def close(self, sender):
        self.send(sender, CLOSED)
        self._latest.pop(sender, None)

    def _arrive(self, receiver, message):
        if receiver in self._latest:
            receiver.post(self, message)
