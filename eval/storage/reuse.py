"""Whether stored work may stand for the work that this run would do."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from audex_jax.common.provenance import Provenance
from eval.storage.journal import Journal

REDOING = "Doing stored work again, as it was made with %s. It is kept, and --reuse takes it."

log = logging.getLogger(__name__)


class StoredWork(Journal):
    """A journal that is worked on. Stale work is done again, or with `reuse` taken and noted."""

    def __init__(self, folder: Path, reuse: bool) -> None:
        super().__init__(folder)
        self.reuse, self._explained = reuse, set[str]()
        self._ran_before = {name for known in self.provenance.values() for name in known.unknowns}
        # For `audio`, `transcript` or a metric, how the making of what was reused differs.
        self.reused: dict[str, list[str]] = defaultdict(list)

    def begin(self, provenance: Provenance) -> str:
        """Record what is about to work, and return its key."""
        for name in self._ran_before.intersection(provenance.unknowns) - self._explained:
            self._explained.add(name)
            log.warning("Running %s again: it has no `revision`, so it may have changed.", name)
        return self.put_provenance(provenance)

    def are_fresh(self, stored: Iterable[str | None], current: str) -> bool:
        """Whether work with these keys of its provenance was made as it would be now."""
        return not any(self._changes(key, current) for key in set(stored))

    def explain_redoing(self, stored: Iterable[str | None], current: str) -> None:
        """Say why work with these keys of its provenance is not used, unless that has been said."""
        keys = dict.fromkeys(stored)
        changes = dict.fromkeys(change for key in keys for change in self._changes(key, current))
        if not self._explained.issuperset(changes):
            self._explained.update(changes)
            log.warning(REDOING, ", ".join(changes))

    def note_use(self, name: str, stored: str | None, current: str) -> None:
        for change in self._changes(stored, current):
            if change not in self.reused[name]:
                self.reused[name].append(change)

    def usable_score(self, name: str, key: str, current: str) -> str | None:
        """The provenance of the stored score that may be used, if there is one."""
        stored = list(self.scores.get(key, ()))
        for provenance in stored:
            if self.are_fresh([provenance], current):
                return provenance
        if stored and self.reuse:
            self.note_use(name, stored[-1], current)
            return stored[-1]
        self.explain_redoing(stored[-1:], current)
        return None

    def _changes(self, stored: str | None, current: str) -> list[str]:
        if stored == current:
            return []
        return self.provenance[current].changes_since(self.provenance.get(stored or ""))
