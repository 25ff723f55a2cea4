"""Whole-store jobs: compact, repair, remove, merge, export and import. Searches go on meanwhile."""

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
from reelvec.search.upkeep import update_index
from reelvec.store.database import DamagedStore, store_errors
from reelvec.store.departures import Departures
from reelvec.store.following import join_histories, settle
from reelvec.store.integrity import drop_unused, find_damage, rebuild, shrink
from reelvec.store.merging import merge_items
from reelvec.store.merging_history import Account, accounts_of, merge_departures, merge_removals
from reelvec.store.reader import snapshot, snapshot_if_any
from reelvec.store.records import StoreSettings
from reelvec.store.removals import remove_item
from reelvec.store.sealing import Keyring
from reelvec.store.writer import StoreWriter, open_writer


class Repair(NamedTuple):
    damaged_copy: Path | None
    lost: list[Failure]


def compact(store: PathLike, progress: bool = False, *, forget: bool = False) -> dict[str, int]:
    """Return how many items, windows and frames were dropped, and the bytes before and after.

    The name and metadata of a file that has gone are erased, but for a copy that only the file
    itself can open, should it turn up elsewhere. `forget` drops that too.
    """
    _settings(folder := absolute_path(store))
    with open_writer(folder) as writer:
        before = writer.info()["bytes"]
        settle(writer)
        dropped = drop_unused(writer, forget)
        _update_index(writer, progress, compacted=True)
        shrink(writer)
        sizes = {"bytes_before": before, "bytes": writer.info()["bytes"]}
    return {f"{name}_dropped": count for name, count in dropped.items()} | sizes


def repair(store: PathLike, progress: bool = False) -> Repair:
    """Keep all that is sound, and a copy of the damaged database. A sound one is left alone."""
    try:
        with snapshot(folder := absolute_path(store)) as reader:
            is_damaged = bool(find_damage(reader))
    except DamagedStore:
        is_damaged = True
    result = Repair(*rebuild(folder)) if is_damaged else Repair(None, [])
    with open_writer(folder) as writer:
        _update_index(writer, progress, compacted=True)
    return result


def remove(store: PathLike, names: Paths) -> IndexReport:
    """Take paths, URLs or imported ids out of the results. A file stays out until it is named."""
    _settings(folder := absolute_path(store))
    report = IndexReport()
    with open_writer(folder) as writer, writer.transaction():
        for name in dict.fromkeys(path_list(names)):
            if remove_item(writer, name) or remove_item(writer, stored_path(name)):
                report.removed += 1
            else:
                report.failed.append(Failure(name, "it is not in the store"))
    return report


def merge(store: PathLike, sources: Paths, progress: bool = False) -> IndexReport:
    """The sources are only read. All must be of one model, and a damaged one is left out."""
    folder = absolute_path(store)
    named = [absolute_path(source) for source in path_list(sources)]
    if not named or folder.resolve() in map(Path.resolve, named):
        raise InputError("name one or more other stores to merge into this one")
    settings, failed = {}, []
    for source in dict.fromkeys(named):
        try:
            settings[source] = _settings(source)
        except DamagedStore as error:
            failed.append(Failure(str(source), str(error)))
    if not settings:
        return IndexReport(failed=failed)
    first_folder, first = next(iter(settings.items()))
    for own in settings.values():
        first.check_space(own.card, first_folder)
    with open_writer(folder) as writer:
        with writer.transaction():
            if existing := writer.settings():
                existing.check_space(first.card, folder)
            else:
                presets = {own.preset for own in settings.values()}
                writer.adopt(first.card, first.frames, "fast" if presets == {"fast"} else "exact")
        counts = _merge_sources(writer, list(settings), failed, Progress(progress))
        _update_index(writer, progress)
    return IndexReport(counts["added"], counts["unchanged"], counts["removed"], failed=failed)


def _merge_sources(
    writer: StoreWriter, sources: list[Path], failed: list[Failure], progress: Progress
) -> Counter[str]:
    """A file may have left one source for another, so each step takes them all in turn."""
    counts = Counter[str]()
    sound = []
    accounts = []
    for source in sources:
        with snapshot(source) as reader, store_errors(writer.folder):
            if damage := find_damage(reader):
                failed.append(Failure(str(source), str(DamagedStore(source, damage[0]))))
                continue
            sound.append(source)
            counts["removed"] += merge_removals(reader, writer)
            accounts += accounts_of(reader)
    counts["removed"] += merge_departures(_unsealed(accounts, writer, sound), writer)
    for source in sound:
        with snapshot(source) as reader, store_errors(writer.folder):
            [total] = reader.connection.execute("SELECT count(*) FROM items").fetchone()
            with progress.stage(source.name, total, "items") as advance:
                counts += merge_items(reader, writer, advance)
    join_histories(writer)
    settle(writer)
    return counts


def _unsealed(accounts: list[Account], writer: StoreWriter, sources: list[Path]) -> list[Account]:
    """Open the departures, the writer's too, of the files that any of the stores still knows."""
    keyring = Keyring(chain(Departures(writer), (account.departure for account in accounts)))
    keyring.search(writer)
    for source in sources:
        with snapshot(source) as reader:
            keyring.search(reader)
    with writer.transaction():
        keyring.unseal_in(writer)
    return [account._replace(departure=keyring.opened(account.departure)) for account in accounts]


def export_vectors(store: PathLike, out: PathLike) -> int:
    """Return the number of rows. The file appears whole or not at all."""
    from reelvec.store import parquet

    if (path := Path(path_text(out))).suffix.lower() != ".parquet":
        raise InputError(f"cannot write {path}: its name must end in .parquet")
    with snapshot(absolute_path(store)) as reader:
        check_vector_path(path)
        with atomic_write(path) as file:
            return parquet.export_vectors(reader, file)


def import_vectors(
    store: PathLike, file: PathLike, model: PathLike | None = None, progress: bool = False
) -> IndexReport:
    """A new store takes `model`, or that of an exported file, or the default one."""
    from reelvec.store.parquet import VectorFile

    folder, source = absolute_path(store), VectorFile(Path(path_text(file)))
    with snapshot_if_any(folder) as reader:
        existing = reader.settings() if reader else None
    card = existing.card if existing else source.card
    if model or not card:
        name = canonical_name(path_text(model)) if model else None
        card = EncoderLoader(folder, Progress(progress), model=name).current().card
    source.check_model(card)
    with open_writer(folder) as writer:
        with writer.transaction():
            if existing:
                writer.adopt(card, existing.frames, existing.preset)
            else:
                writer.adopt(card, DEFAULT_FRAMES)
        with Progress(progress).stage("Importing", source.rows, "rows") as advance:
            report = source.import_into(writer, card, advance)
        settle(writer)
        _update_index(writer, progress)
    return report


def _update_index(writer: StoreWriter, progress: bool, compacted: bool = False) -> None:
    loader = EncoderLoader(writer.folder, Progress(progress))
    update_index(writer, loader.for_settings(writer.settings()), loader.progress, compacted)


def _settings(folder: Path) -> StoreSettings:
    with snapshot(folder) as reader:
        settings = reader.settings()
    assert settings
    return settings
