"""Jobs on a whole store: compact, repair, remove, merge, export and import.

Searches go on while they run. All but the export are writers, so they raise `StoreError` while
another writer has the store.
"""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from reelvec.errors import InputError
from reelvec.io.reading import PathLike, Paths, absolute_path, path_list, path_text
from reelvec.io.writing import atomic_write, check_vector_path
from reelvec.media.files import stored_path
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models.names import canonical_name
from reelvec.pipeline.loader import EncoderLoader
from reelvec.progress import Progress
from reelvec.results import Failure, IndexReport
from reelvec.search.approximate import update_index
from reelvec.store.database import DamagedStore, store_errors
from reelvec.store.following import join_shard_histories, settle_metadata
from reelvec.store.history import Keyring
from reelvec.store.integrity import drop_unused, find_damage, rebuild, shrink
from reelvec.store.merging import (
    MergeOutcome,
    SourceDeparture,
    merge_departures,
    merge_items,
    merge_removals,
    read_departures,
)
from reelvec.store.reader import snapshot, snapshot_if_any
from reelvec.store.records import StoreSettings
from reelvec.store.removals import remove_item
from reelvec.store.writer import StoreWriter, open_writer, writing_turn


class Repair(NamedTuple):
    """What `repair` has done.

    Attributes:
        damaged_copy: The folder in which the damaged database is kept, or None if it was sound.
        lost: What could not be saved. Each reason says how to bring it back.
    """

    damaged_copy: Path | None
    lost: list[Failure]


def compact(store: PathLike, progress: bool = False, *, forget: bool = False) -> dict[str, int]:
    """Drop the vectors that no result needs, and give the space back.

    The name and metadata of a file that has gone are erased, but for an encrypted copy that only
    the file itself can open, should it turn up elsewhere.

    Args:
        store: The store's folder. It needs free space of twice its new size, half of it in TMPDIR.
        progress: Whether to show progress bars on stderr.
        forget: Whether to drop the encrypted copies too. Later merges then miss those deletions.

    Returns:
        The counts `items_dropped`, `windows_dropped` and `frames_dropped`, and the store's size as
        `bytes_before` and `bytes`.
    """
    folder = _existing_store(store)
    with writing_turn(folder), open_writer(folder, Progress(progress)) as writer:
        bytes_before = writer.info()["bytes"]
        settle_metadata(writer)
        dropped = drop_unused(writer, forget)
        _update_search_index(writer, progress, compacted=True)
        shrink(writer)
        return {
            "items_dropped": dropped["items"],
            "windows_dropped": dropped["windows"],
            "frames_dropped": dropped["frames"],
            "bytes_before": bytes_before,
            "bytes": writer.info()["bytes"],
        }


def repair(store: PathLike, progress: bool = False) -> Repair:
    """Rebuild a damaged store from all that is sound in it. A sound database is left as it is.

    The approximate search index, if the store has one, is written anew in either case.

    Args:
        store: The store's folder. A rebuild needs free space of three times its size.
        progress: Whether to show progress bars on stderr.

    Returns:
        Where the damaged database is kept, and what was lost.
    """
    folder = absolute_path(store)
    with writing_turn(folder):
        result = Repair(*rebuild(folder)) if _is_damaged(folder) else Repair(None, [])
        with open_writer(folder, Progress(progress)) as writer:
            _update_search_index(writer, progress, compacted=True)
    return result


def remove(store: PathLike, names: Paths) -> IndexReport:
    """Take items out of the results. A file stays out until `Engine.index` names the file itself.

    Args:
        store: The store's folder.
        names: One or more paths, URLs or imported ids.

    Returns:
        A report with the count `removed`, and in `failed` the names that are not in the store.
    """
    folder = _existing_store(store)
    report = IndexReport()
    with writing_turn(folder), open_writer(folder) as writer:
        with writer.transaction():
            for name in dict.fromkeys(path_list(names)):
                if remove_item(writer, name) or remove_item(writer, stored_path(name)):
                    report.removed += 1
                else:
                    report.failed.append(Failure(name, "it is not in the store"))
        _update_search_index(writer, progress=False)  # an upgrade may have dropped it
    return report


def merge(store: PathLike, sources: Paths, progress: bool = False) -> IndexReport:
    """Copy other stores into one, with their frames and metadata. Nothing is encoded again.

    Of two records of a path, the one that was written later stays, even if it is a deletion.

    Args:
        store: The folder of the store to merge into. It is made if need be.
        sources: The folders of one or more stores of the same model. They are only read.
        progress: Whether to show progress bars on stderr.

    Returns:
        A report that counts items. A damaged source is left out, and is listed in `failed`.
    """
    folder = absolute_path(store)
    source_folders = [absolute_path(source) for source in path_list(sources)]
    if not source_folders or folder.resolve() in map(Path.resolve, source_folders):
        raise InputError("name one or more other stores to merge into this one")
    report = IndexReport()
    source_settings = _read_source_settings(source_folders, report)
    if not source_settings:
        return report
    with writing_turn(folder), open_writer(folder, Progress(progress)) as writer:
        _adopt_source_settings(writer, list(source_settings.values()))
        _merge_sources(writer, list(source_settings), report, Progress(progress))
        _update_search_index(writer, progress)
    return report


def export_vectors(store: PathLike, out: PathLike) -> int:
    """Write every scene in the results as Parquet. The file appears whole or not at all.

    Args:
        store: The store's folder.
        out: The file to write. Its name must end in .parquet.

    Returns:
        The number of rows, one for each scene.
    """
    from reelvec.store import parquet

    path = Path(path_text(out))
    if path.suffix.lower() != ".parquet":
        raise InputError(f"cannot write {path}: its name must end in .parquet")
    with snapshot(absolute_path(store)) as reader:
        check_vector_path(path)
        with atomic_write(path) as file:
            return parquet.export_vectors(reader, file)


def import_vectors(
    store: PathLike, file: PathLike, model: PathLike | None = None, progress: bool = False
) -> IndexReport:
    """Add vectors that were made elsewhere, by the store's model. They are scaled to unit length.

    Args:
        store: The store's folder. It is made if need be.
        file: An export, or any Parquet file with the columns `id` and `vector`. Further columns
            become metadata.
        model: The model that made the vectors. By default the store's, or else the one that an
            export names. It must be given if there is neither.
        progress: Whether to show progress bars on stderr.

    Returns:
        A report that counts items. A bad row is skipped, and is listed in `failed`.
    """
    from reelvec.store.parquet import VectorFile

    folder = absolute_path(store)
    source = VectorFile(Path(path_text(file)))
    with snapshot_if_any(folder) as reader:
        existing = reader.settings() if reader else None
    card = existing.card if existing else source.card
    if model:
        name = canonical_name(path_text(model))
        card = EncoderLoader(folder, Progress(progress), model=name).current().card
    if not card:  # many models' vectors are equally wide, so a wrong guess would go unnoticed
        cause = "neither it nor the store says which model made its vectors"
        raise InputError(f"cannot import {path_text(file)}: {cause}; name it with --model")
    source.check_model(card)
    with writing_turn(folder), open_writer(folder, Progress(progress)) as writer:
        with writer.transaction():
            if existing:
                writer.adopt(card, existing.frames, existing.preset)
            else:
                writer.adopt(card, DEFAULT_FRAMES)
        with Progress(progress).stage("Importing", source.rows, "rows") as advance:
            report = source.import_into(writer, card, advance)
        settle_metadata(writer)
        _update_search_index(writer, progress)
    return report


def _existing_store(store: PathLike) -> Path:
    """Return a store's folder. Raise if it has no store, since `open_writer` would make one."""
    folder = absolute_path(store)
    with snapshot(folder):
        return folder


def _is_damaged(folder: Path) -> bool:
    try:
        with snapshot(folder) as reader:
            return bool(find_damage(reader))
    except DamagedStore:
        return True


def _update_search_index(writer: StoreWriter, progress: bool, compacted: bool = False) -> None:
    loader = EncoderLoader(writer.folder, Progress(progress))
    update_index(writer, loader.for_settings(writer.settings()), loader.progress, compacted)


def _read_source_settings(sources: list[Path], report: IndexReport) -> dict[Path, StoreSettings]:
    """Return the settings of the sources that can be opened. Raise unless all are of one model."""
    by_source = {}
    for source in dict.fromkeys(sources):
        try:
            with snapshot(source) as reader:
                by_source[source] = reader.known_settings()
        except DamagedStore as error:
            report.failed.append(Failure(str(source), str(error)))
    for settings in by_source.values():
        first_source = next(iter(by_source))
        by_source[first_source].check_space(settings.card, first_source)
    return by_source


def _adopt_source_settings(writer: StoreWriter, sources: list[StoreSettings]) -> None:
    """Give a new store the settings of its first source. An existing one must have its model."""
    first = sources[0]
    with writer.transaction():
        if existing := writer.settings():
            existing.check_space(first.card, writer.folder)
        else:
            are_all_fast = all(source.preset == "fast" for source in sources)
            writer.adopt(first.card, first.frames, "fast" if are_all_fast else "exact")


def _merge_sources(
    writer: StoreWriter, sources: list[Path], report: IndexReport, progress: Progress
) -> None:
    """Take the sound sources through the steps that `reelvec.store.merging` explains.

    Inside a source's snapshot, `store_errors` keeps a failed write from being blamed on the source.
    """
    sound_sources = []
    departures = []
    for source in sources:
        with snapshot(source) as reader, store_errors(writer.folder):
            if damage := find_damage(reader):
                report.failed.append(Failure(str(source), str(DamagedStore(source, damage[0]))))
                continue
            sound_sources.append(source)
            report.removed += merge_removals(reader, writer)
            departures += read_departures(reader)

    departures = _unseal_departures(departures, writer, sound_sources)
    report.removed += merge_departures(departures, writer)

    outcomes = Counter[MergeOutcome]()
    for source in sound_sources:
        with (
            snapshot(source) as reader,
            store_errors(writer.folder),
            progress.stage(source.name, reader.count_items(), "items") as advance,
        ):
            outcomes += merge_items(reader, writer, advance)
    report.added += outcomes[MergeOutcome.ADDED]
    report.unchanged += outcomes[MergeOutcome.UNCHANGED]
    report.removed += outcomes[MergeOutcome.REMOVED]

    join_shard_histories(writer)
    settle_metadata(writer)


def _unseal_departures(
    departures: list[SourceDeparture], writer: StoreWriter, sources: list[Path]
) -> list[SourceDeparture]:
    """Unseal the departures, the writer's too, of the files that any of the stores still knows."""
    keyring = Keyring(chain(writer.departures, (theirs.departure for theirs in departures)))
    keyring.collect_from(writer)
    for source in sources:
        with snapshot(source) as reader:
            keyring.collect_from(reader)
    with writer.transaction():
        keyring.unseal_table(writer.departures)
    return [theirs._replace(departure=keyring.unsealed(theirs.departure)) for theirs in departures]
