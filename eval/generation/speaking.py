"""Speaking the clips that are missing from a folder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from more_itertools import map_reduce, unique_everseen

from eval.generation.audio_folder import AudioFolder
from eval.generation.systems import Item, SpokenClip
from eval.storage.reuse import StoredWork


def missing_items(store: StoredWork, items: Sequence[Item]) -> list[Item]:
    """One item for each clip that has to be made. Another system's files are always read anew."""
    return [
        item
        for item in unique_everseen(items, lambda item: item.path)
        if isinstance(item.system, AudioFolder) or not store.has_clip(item.path)
    ]


def record_items(items: Sequence[Item]) -> Iterator[SpokenClip]:
    """Have each system speak its items, one system after another."""
    items_by_system = map_reduce(items, lambda item: item.system)
    for system, system_items in items_by_system.items():
        yield from system.record(system_items)


def store_clip(store: StoredWork, spoken: SpokenClip) -> None:
    """Write a clip to the store, with its seed and its provenance."""
    item = spoken.item
    provenance_key = store.put_provenance(item.provenance)
    clip = replace(spoken.clip, seed=item.settings.get("seed"), provenance=provenance_key)
    store.put_clip(item.path, spoken.wav, clip)


def speak_missing(store: StoredWork, items: Sequence[Item]) -> Iterator[Item]:
    """Speak the missing clips, and yield every item as soon as its clip is in the store."""
    missing = missing_items(store, items)
    missing_paths = {item.path for item in missing}
    for item in items:
        if item.path not in missing_paths:
            current_key = store.put_provenance(item.provenance)
            store.note_reuse("audio", store.clips[item.path].provenance, current_key)
            yield item

    items_by_path = map_reduce(items, lambda item: item.path)
    for spoken in record_items(missing):
        store_clip(store, spoken)
        yield from items_by_path[spoken.item.path]
