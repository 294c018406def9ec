"""Whether stored work may stand for the work that this run would do."""

import logging
from collections.abc import Iterable

from audex_jax.common.provenance import Provenance
from eval.storage.journal import Journal

log = logging.getLogger(__name__)


class ReusePolicy:
    """Stale work is done again, with a line that says why, or is taken and then reported."""

    def __init__(self, journal: Journal, takes_stale_work: bool) -> None:
        self._journal, self._takes_stale_work = journal, takes_stale_work
        self._earlier_unknowns = {
            name for provenance in journal.provenance.values() for name in provenance.unknowns
        }
        self._explained: set[str] = set()
        self.notes: dict[str, None] = {}  # sentences for the results, in order

    def register(self, provenance: Provenance) -> str:
        """Record what is about to work, and return its key."""
        for name in provenance.unknowns:
            if name in self._earlier_unknowns and name not in self._explained:
                self._explained.add(name)
                log.warning("Running %s again: it has no `revision`, so it may have changed.", name)
        return self._journal.put_provenance(provenance)

    def accepts(self, work: str, stored: Iterable[str | None], current: str) -> bool:
        """Whether `work`, such as `clips`, with these keys of its provenance may be used."""
        changes = [change for key in stored for change in self._changes(key, current)]
        if self._takes_stale_work or not changes:
            return True
        if not self._explained.issuperset(changes):
            self._explained.update(changes)
            log.warning(
                "Doing stored work again: the %s were made with %s. They are kept, and --reuse "
                "takes them anyway.",
                work,
                ", ".join(dict.fromkeys(changes)),
            )
        return False

    def note_use(self, work: str, stored: str | None, current: str) -> None:
        if changes := self._changes(stored, current):
            self.notes[f"Reused {work} were made with {', '.join(changes)}."] = None

    def _changes(self, stored: str | None, current: str) -> list[str]:
        known = self._journal.provenance
        return [] if stored == current else known[current].changes_since(known.get(stored or ""))
