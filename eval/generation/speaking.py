"""Speaking whatever clips a folder lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from more_itertools import map_reduce, unique_everseen
from tqdm import tqdm

from eval.generation.systems import AudioFolder, Item, Recording
from eval.storage.journal import Journal
from eval.storage.reuse import ReusePolicy


def missing_from(journal: Journal, items: Sequence[Item]) -> list[Item]:
    """One item for each clip that has to be made. Another system's files are always read anew."""
    return [
        item
        for item in unique_everseen(items, lambda item: item.path)
        if isinstance(item.system, AudioFolder) or not journal.has_clip(item.path)
    ]


def recordings_of(items: Sequence[Item]) -> Iterator[Recording]:
    for system, its_items in map_reduce(items, lambda item: item.system).items():
        yield from system.record(its_items)


def store(journal: Journal, recording: Recording) -> None:
    item, wav, clip = recording
    provenance = journal.put_provenance(item.provenance)
    seed = item.settings.get("seed")
    journal.put_clip(item.path, wav, replace(clip, seed=seed, provenance=provenance))


def as_stored(
    items: Sequence[Item], journal: Journal, policy: ReusePolicy, progress: bool
) -> Iterator[Item]:
    """Yield each item as soon as its clip is in the journal."""
    waiting, missing = map_reduce(items, lambda item: item.path), missing_from(journal, items)
    total, missing_paths = len(waiting), {item.path for item in missing}
    for item in items:
        if item.path not in missing_paths:
            current = journal.put_provenance(item.provenance)
            policy.note_use("clips", journal.clips[item.path].provenance, current)
            yield item
    done = total - len(missing)
    with tqdm(desc="speaking", total=total, initial=done, unit="clip", disable=not progress) as bar:
        for recording in recordings_of(missing):
            store(journal, recording)
            bar.update()
            yield from waiting[recording[0].path]
