"""Speaking whatever clips a folder lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from more_itertools import map_reduce, unique_everseen

from eval.generation.systems import AudioFolder, Item, Recording
from eval.storage.reuse import StoredWork


def missing_from(store: StoredWork, items: Sequence[Item]) -> list[Item]:
    """One item for each clip that has to be made. Another system's files are always read anew."""
    return [
        item
        for item in unique_everseen(items, lambda item: item.path)
        if isinstance(item.system, AudioFolder) or not store.has_clip(item.path)
    ]


def recordings_of(items: Sequence[Item]) -> Iterator[Recording]:
    for system, its_items in map_reduce(items, lambda item: item.system).items():
        yield from system.record(its_items)


def keep(store: StoredWork, recording: Recording) -> None:
    item, wav, clip = recording
    provenance, seed = store.put_provenance(item.provenance), item.settings.get("seed")
    store.put_clip(item.path, wav, replace(clip, seed=seed, provenance=provenance))


def as_stored(store: StoredWork, items: Sequence[Item]) -> Iterator[Item]:
    """Yield each item as soon as its clip is in the store."""
    waiting, missing = map_reduce(items, lambda item: item.path), missing_from(store, items)
    missing_paths = {item.path for item in missing}
    for item in items:
        if item.path not in missing_paths:
            current = store.put_provenance(item.provenance)
            store.note_use("audio", store.clips[item.path].provenance, current)
            yield item
    for recording in recordings_of(missing):
        keep(store, recording)
        yield from waiting[recording[0].path]
