"""Works out which rank the others wait for."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .trace_file import GroupName, Span

MOST_OPEN_CALLS = 100_000


class Stragglers:
    """The last rank to reach a call waits least in it, so this needs no common clock."""

    def __init__(self) -> None:
        self._open: dict[tuple[GroupName, int], tuple[int, tuple[int, int], int]] = {}
        self._nanoseconds: Counter[int] = Counter()
        self._times_last: Counter[int] = Counter()

    def add(self, rank: int, spans: Iterable[Span]) -> None:
        for span in spans:
            if not span.number:
                continue
            call, wait = (span.group, span.number), span.opened - span.began
            seen, shortest, longest = self._open.pop(call, (0, (wait, rank), wait))
            seen, shortest, longest = seen + 1, min(shortest, (wait, rank)), max(longest, wait)
            if seen < span.group.size:
                self._open[call] = seen, shortest, longest
            elif seen > 1:
                self._nanoseconds[shortest[1]] += longest - shortest[0]
                self._times_last[shortest[1]] += 1
        for call in list(self._open)[: max(0, len(self._open) - MOST_OPEN_CALLS)]:
            del self._open[call]

    def verdict(self, hosts: Sequence[str]) -> str:
        if not self._nanoseconds:
            return "No rank waited for another."
        [(rank, nanoseconds)] = self._nanoseconds.most_common(1)
        return (
            f"The others waited most for rank {rank} ({hosts[rank]}): {nanoseconds / 1e9:.3f} s, "
            f"in the {self._times_last[rank]} of {self._times_last.total()} calls that it reached "
            "last."
        )
