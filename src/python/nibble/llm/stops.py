"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Collection, Sequence


class Stops:
    """Holds back what may turn out to start a stop.

    Special tokens come as hidden pieces, which are not given out. A stop that spells a whole one sees them, and any
    other sees the text as the reader does.
    """

    def __init__(self, stops: Sequence[str], special: Collection[str], keep: bool = False) -> None:
        """With `keep`, the stop is given out too."""
        self._stops: dict[bool, list[str]] = {False: [], True: []}
        for stop in filter(None, stops):
            self._stops[any(spelling in stop for spelling in special)].append(stop)
        self._first_characters = {stop[0] for stop in stops if stop}
        self._keep = keep
        self._held: list[tuple[str, bool]] = []
        self.found = False

    def push(self, text: str, hidden: bool = False) -> str:
        if hidden and not any(text in stop for stop in self._stops[True]):
            return ""
        if not (hidden or self._held) and self._first_characters.isdisjoint(text):
            return text
        self._held += [(char, hidden) for char in text]
        matches, undecided = [], [len(self._held)]
        for sees_hidden, stops in self._stops.items():
            places = [at for at, (_, is_hidden) in enumerate(self._held) if sees_hidden or not is_hidden]
            seen = "".join(self._held[at][0] for at in places)
            for stop in stops:
                if (at := seen.find(stop)) >= 0:
                    matches.append((places[at], places[at + len(stop) - 1] + 1))
                at = seen.find(stop[0])
                while at >= 0 and not stop.startswith(seen[at:]):
                    at = seen.find(stop[0], at + 1)
                undecided += [places[at]] if at >= 0 else []
        if not matches:
            return self._release(min(undecided))
        self.found = True
        start, end = min(matches)
        stop = "".join(char for char, _ in self._held[start:end])
        return self._release(start) + (stop if self._keep else "")

    def finish(self) -> str:
        return "" if self.found else self._release(len(self._held))

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return "".join(char for char, hidden in released if not hidden)
