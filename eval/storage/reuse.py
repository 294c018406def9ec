"""Whether stored work may stand for the work that this run would do."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from audex_jax.common.provenance import Provenance
from eval.storage.journal import Journal

STALE_WARNING = "Doing stored work again, as it was made with %s. It is kept, and --reuse takes it."

log = logging.getLogger(__name__)


class StoredWork(Journal):
    """A journal that knows which of its work is stale.

    Stale work is done again, or with `reuse` is taken and noted. A `stored_key` names the
    provenance of stored work, and a `current_key` that of what would do the work in this run.
    """

    def __init__(self, folder: Path, reuse: bool) -> None:
        super().__init__(folder)
        self.reuse = reuse
        # For `audio`, `transcript` or a metric, how the making of what was reused differs.
        self.reused: dict[str, list[str]] = defaultdict(list)
        self._warned_about: set[str] = set()
        # The functions without a revision that have run in this folder before.
        self._earlier_unknowns: set[str] = set()
        for provenance in self.provenance.values():
            self._earlier_unknowns.update(provenance.unknowns)

    def register(self, provenance: Provenance) -> str:
        """Record the provenance of work that is about to be done, and return its key."""
        repeated = self._earlier_unknowns.intersection(provenance.unknowns)
        for name in repeated - self._warned_about:
            self._warned_about.add(name)
            log.warning("Running %s again: it has no `revision`, so it may have changed.", name)
        return self.put_provenance(provenance)

    def are_fresh(self, stored_keys: Iterable[str | None], current_key: str) -> bool:
        """Whether all the stored work was made as this run would make it."""
        return not any(self._changes(stored_key, current_key) for stored_key in set(stored_keys))

    def warn_of_stale_work(self, stored_keys: Iterable[str | None], current_key: str) -> None:
        """Say why the stored work is not used, unless that has been said."""
        changes = []
        for stored_key in dict.fromkeys(stored_keys):
            changes += self._changes(stored_key, current_key)
        if not self._warned_about.issuperset(changes):
            self._warned_about.update(changes)
            log.warning(STALE_WARNING, ", ".join(dict.fromkeys(changes)))

    def note_reuse(self, name: str, stored_key: str | None, current_key: str) -> None:
        """Add to `reused` how the stored work differs from this run's, if it does."""
        for change in self._changes(stored_key, current_key):
            if change not in self.reused[name]:
                self.reused[name].append(change)

    def find_usable_score(self, name: str, score_key: str, current_key: str) -> str | None:
        """The key of the provenance of a stored score that may be used, if there is one."""
        stored_keys = list(self.scores.get(score_key, ()))
        if not stored_keys:
            return None
        for stored_key in stored_keys:
            if self.are_fresh([stored_key], current_key):
                return stored_key
        latest_key = stored_keys[-1]
        if self.reuse:
            self.note_reuse(name, latest_key, current_key)
            return latest_key
        self.warn_of_stale_work([latest_key], current_key)
        return None

    def _changes(self, stored_key: str | None, current_key: str) -> list[str]:
        if stored_key == current_key:
            return []
        stored = self.provenance.get(stored_key) if stored_key else None
        return self.provenance[current_key].changes_since(stored)
