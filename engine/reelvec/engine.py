"""The public `Engine`: a facade over an encoder, a pipeline and, if wanted, a store."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelvec.errors import InputError, MediaError, ReelvecError
from reelvec.indexing.items import ItemWriter, NewItem, Put
from reelvec.indexing.metadata import Metadata
from reelvec.indexing.run import IndexRun
from reelvec.io.reading import PathLike, Paths, absolute_path, path_list, path_text, text_list
from reelvec.media import check_frame_count
from reelvec.media.discovery import Shard
from reelvec.media.memory import MediaInput, media_list
from reelvec.models.card import ModelCard
from reelvec.models.names import DEFAULT_CAPTIONER, canonical_name
from reelvec.pipeline.files import FileRunner
from reelvec.pipeline.loader import EncoderLoader
from reelvec.progress import Progress
from reelvec.results import (
    Captions,
    Classifications,
    Embeddings,
    Failure,
    Hit,
    IndexReport,
    Interrupted,
    Item,
    LabelScore,
    Scene,
)
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, check_text
from reelvec.runtimes.selection import (
    DecoderName,
    Plan,
    PrecisionName,
    Preset,
    Request,
    RuntimeName,
)
from reelvec.search.searcher import Query, StoreSearch, unit_query
from reelvec.store.filters import Filter
from reelvec.store.reader import StoreReader, snapshot, snapshot_if_any
from reelvec.store.writer import open_writer, writing_turn

ManyMedia: TypeAlias = "MediaInput | Iterable[MediaInput]"
_ITEMS_PER_COMMIT = 32  # of `add_many`


class Engine:
    """Embeds, indexes, searches, classifies and captions videos and images.

    Nothing is loaded until it is needed. Threads may share an engine; its runs over files take
    turns. Ctrl-C during a run raises a `KeyboardInterrupt` whose `finished` is the result so far.

    Media in memory is bytes, a binary file, a PIL image, RGB uint8 [H, W, 3] or [N, H, W, 3], or
    what `read_frames` returns.

    Args:
        store: The store's folder. `index`, `search` and items by id need one; the others reuse its
            frames.
        model: A Hugging Face id, a short name or a local checkpoint. By default the store's model,
            or else the default one.
        frames: How many frames stand for a file or, in `index`, for each 32 s of it. By default
            the store's count, or else 16. Time grows in step with it.
        preset: "exact", or "fast", which skips frames and is less exact. By default the
            store's preset, or else "exact".
        precision: "fp32", "bf16", "fp16" or "int8". "auto" takes the fastest that keeps a file's
            vector at a cosine of 0.999 to that of "fp32", the reference.
        device: "auto", "cpu", "cuda", or numbered GPUs such as "cuda:0,2".
        runtime: The library that runs the image tower. "auto" takes the fastest that passes a
            trial; a named one runs or raises.
        decoder: "pyav", which "auto" also takes, or "dali", whose pixels differ slightly.
        image_onnx: An ONNX file to run in place of the image tower. It needs `runtime="tensorrt"`.
        progress: Whether to show progress bars on stderr.
        one_query: Whether to start a text search sooner, at the cost of a slower search.
        ray: A Ray cluster's address, or "local". Files are then decoded and encoded there.
    """

    def __init__(
        self,
        store: PathLike | None = None,
        *,
        model: PathLike | None = None,
        frames: int | None = None,
        preset: Preset | None = None,
        precision: PrecisionName = "auto",
        device: str = "auto",
        runtime: RuntimeName = "auto",
        decoder: DecoderName = "auto",
        image_onnx: PathLike | None = None,
        progress: bool = False,
        one_query: bool = False,
        ray: str | None = None,
    ) -> None:
        if frames is not None:
            check_frame_count(frames)
        onnx_path = None if image_onnx is None else os.path.abspath(path_text(image_onnx))
        request = Request(
            device, runtime, decoder, onnx_path, one_query, preset or "exact", precision
        )
        self.loader = EncoderLoader(
            store=None if store is None else absolute_path(store),
            progress=Progress(progress),
            request=request,
            model=None if model is None else canonical_name(path_text(model)),
            frames=None if frames is None else int(frames),
            preset=preset,
        )
        self.ray = ray
        self._files = FileRunner(self.loader, ray)
        self._search = StoreSearch()
        self._items = ItemWriter(self.store, self.loader, self._files) if self.store else None

    @property
    def store(self) -> Path | None:
        """The store's folder, as an absolute path."""
        return self.loader.store

    @property
    def plan(self) -> Plan:
        """The backends and their reasons. A model's first use has to try them."""
        return self.loader.current().plan

    @property
    def card(self) -> ModelCard:
        """The model's name, its vectors' width, and what decides them."""
        return self.loader.current().card

    @property
    def items(self) -> ItemWriter:
        """The writer behind `add`, `update` and `remove`, which the server shares."""
        if self._items is None:
            raise InputError("items by id need a store: use Engine(store=FOLDER)")
        return self._items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the decoder processes and free the model. They come back if the engine is used."""
        if self._items:
            self._items.close()
        self._files.close()
        self._search.close()
        self.loader.unload()

    def index(
        self,
        paths: Paths,
        *,
        prune: bool = False,
        shard: str | None = None,
        metadata: Metadata | Mapping[str, Mapping[str, Any]] | None = None,
    ) -> IndexReport:
        """Add new and changed files to the store, and drop those gone from the given folders.

        Work is saved as it is done. Bad files are listed in the report.

        Args:
            paths: One or more files, folders or URLs. A file that was removed from the store comes
                back only if it is named itself.
            prune: Whether every file that is gone leaves the results, wherever it was.
            shard: One share of the files, such as "3/8".
            metadata: Keys and values by path. They replace what those files had.
        """
        folder = self._need_store("index")
        names = path_list(paths)
        share = _parse_shard(shard)
        if isinstance(metadata, Mapping):
            metadata = Metadata.of(metadata)
        with writing_turn(folder), self._files.lock:
            self._check_before_new_store(folder)
            with open_writer(folder, self.loader.progress) as writer:
                settings = writer.settings()
                encoder = self.loader.for_settings(settings)
                run = IndexRun(
                    writer,
                    encoder,
                    self._files.pipeline(encoder),
                    self.loader.sampling(settings),
                    self.loader.progress,
                    resample=self.loader.frames is not None,
                )
                return run.run(names, prune, share, metadata)

    def add(self, id: str, media: MediaInput, metadata: Mapping[str, Any] | None = None) -> None:
        """Insert an item under an id of your own, or replace it whole. Its media is not kept.

        Once this returns, the item is on the disk and the next search finds it. Media that cannot
        be read raises `MediaError`, and the id keeps what it had.

        Args:
            id: Any text of up to 1,024 bytes, but not the path of an indexed file.
            media: A video or image, as a path or in memory.
            metadata: Its keys and values, by which a search can filter.
        """
        [result] = self.items.put([NewItem(id, media, metadata)])
        if isinstance(result, ReelvecError):
            raise result

    def add_many(self, items: Iterable[Sequence[Any]]) -> IndexReport:
        """Add items in batches, which is faster than one by one. Bad ones are listed in the report.

        Args:
            items: Each is `(id, media)` or `(id, media, metadata)`, as for `add`. They are taken
                32 at a time, so an open file must stay open until its batch is written.
        """
        report = IndexReport()
        remaining = map(_new_item, items)
        try:
            while batch := list(islice(remaining, _ITEMS_PER_COMMIT)):
                for item, result in zip(batch, self.items.put(batch, report), strict=True):
                    _count_put(report, item, result)
        except KeyboardInterrupt:
            raise Interrupted(report) from None
        return report

    def update(self, id: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Change some of an item's metadata, and return all of it. No item raises `UnknownItem`.

        Args:
            id: The item's id, or a file's path as a hit spells it.
            changes: The keys to set. A value of None deletes its key, and other keys stay.
        """
        return self.items.update(id, changes)

    def remove(self, ids: str | Iterable[str]) -> IndexReport:
        """Take items out of the results. Unknown ids are listed in the report.

        Args:
            ids: One or more ids, or files' paths as hits spell them. A removed file stays out
                until `index` names it.
        """
        return self.items.remove(text_list(ids))

    def item(self, id: str) -> Item | None:
        """Return an item, or None if no search could find it.

        Args:
            id: The item's id, or a file's path as a hit spells it.
        """
        return self.items.get(id)

    def search(
        self,
        text: str | None = None,
        k: int = 10,
        *,
        like: "MediaInput | None" = None,
        vector: ArrayLike | None = None,
        moments: bool = False,
        prefix: str | None = None,
        where: Mapping[str, Any] | None = None,
        min_score: float | None = None,
        offset: int = 0,
        exact: bool = False,
    ) -> list[Hit]:
        """Return the stored files that best match a text, a file or a vector, best first.

        Args:
            text: What to look for, in words. Give one of `text`, `like` and `vector`.
            k: How many hits to return.
            like: A video or image to find more of, as a path or in memory.
            vector: A query vector of the model's width. It need not have unit length.
            moments: Whether every scene may be a hit. Otherwise a file appears once, at its best.
            prefix: What a hit's absolute path must start with.
            where: For each metadata key, the value that a hit must have, a list of values, or
                operators, as in `{"views": {"gte": 100}}`. See [filters](library.md#filters).
            min_score: The lowest cosine that counts as a hit.
            offset: How many of the best hits to skip, for paging.
            exact: Whether to score every window of a large store, which is slower than its
                approximate index.
        """
        folder = self._need_store("search")
        k = _checked_k(k)
        only = Filter.make(prefix, where)
        if sum(given is not None for given in (text, like, vector)) != 1:
            raise InputError("give either a text to search for or a file to be like")
        if offset < 0 or (min_score is not None and math.isnan(min_score)):
            raise InputError("the offset must be at least 0, and the least score a number")
        if text is not None:
            check_text(text, "the query", blank=False)
            settings = self._search.read(folder, StoreReader.settings)
            vector = self.loader.for_settings(settings).embed_query(text)
        elif like is not None:
            with snapshot(folder):  # so that a missing store is named before any work is done
                vector = self._files.embed_one(like)

        def find_hits(reader: StoreReader) -> list[Hit]:
            encoder = self.loader.for_settings(reader.settings())
            unit = unit_query(vector, encoder.card.dimension)
            floor = -math.inf if min_score is None else min_score
            query = Query(unit, k, moments, only, floor, offset)
            return self._search.search(reader, encoder, query, exact)

        return self._search.read(folder, find_hits)

    def embed(self, paths: ManyMedia, *, shard: str | None = None) -> Embeddings:
        """Return a unit vector for each file, however long: the mean of its sampled frames.

        Args:
            paths: One or more files, folders, URLs or pieces of media in memory.
            shard: One share of the files, such as "3/8".
        """
        return self._files.embed(media_list(paths), _parse_shard(shard))

    def scenes(self, path: MediaInput) -> list[Scene]:
        """Return a file's scenes in order, as `index` would cut them. A photo has one.

        Nothing is written to the store. A file that cannot be read raises `MediaError`.

        Args:
            path: A video or image, as a path or in memory.
        """
        return self._files.scenes(path)

    def embed_texts(self, texts: str | Iterable[str]) -> NDArray[np.float32]:
        """Return unit vectors, float32 [N, D].

        Args:
            texts: One or more texts. What lies past the model's context is cut off.
        """
        texts = text_list(texts)
        return self.loader.current().embed_texts(texts)

    def classify(
        self,
        paths: ManyMedia,
        labels: str | Iterable[str],
        *,
        templates: str | Iterable[str] = DEFAULT_TEMPLATE,
        k: int = 5,
    ) -> Classifications:
        """Return each file's best labels.

        Args:
            paths: One or more files, folders, URLs or pieces of media in memory.
            labels: The class names. One such as "HorseRace" is read as words.
            templates: Sentences with `{}` for the label. Several are averaged for each label.
            k: How many labels to return for each file.
        """
        k = _checked_k(k)
        return self._files.classify(media_list(paths), _distinct(labels), text_list(templates), k)

    def ask(
        self, path: MediaInput, question: str, choices: str | Iterable[str], *, k: int = 5
    ) -> list[LabelScore]:
        """Return the answers to a question about one file that fit it best.

        Args:
            path: A video or image, as a path or in memory.
            question: The question, in words.
            choices: The answers to rank.
            k: How many answers to return.
        """
        k = _checked_k(k)
        return self._files.ask(path, question, _distinct(choices), k)

    def caption(
        self, paths: ManyMedia, model: PathLike = DEFAULT_CAPTIONER, prompt: str | None = None
    ) -> Captions:
        """Write a sentence about each file.

        Args:
            paths: One or more files, folders, URLs or pieces of media in memory.
            model: BLIP-2, or a chat model that takes images. The last one used stays loaded.
            prompt: What the model is told, in place of its default instruction.
        """
        return self._files.caption(media_list(paths), path_text(model), prompt)

    def _need_store(self, verb: str) -> Path:
        if self.store is None:
            raise InputError(f"`{verb}` needs a store: use Engine(store=FOLDER)")
        return self.store

    def _check_before_new_store(self, folder: Path) -> None:
        """Raise for an unknown model, or for a missing Ray, before an empty store is made."""
        with snapshot_if_any(folder) as reader:
            if reader is None:
                encoder = self.loader.for_settings(None)
                _ = encoder.card  # finding it is what raises
                self._files.pipeline(encoder)


def _new_item(fields: Sequence[Any]) -> NewItem:
    if not isinstance(fields, tuple | list) or len(fields) not in (2, 3):
        raise InputError("each item must be (id, media) or (id, media, metadata)")
    return NewItem(*fields)


def _count_put(report: IndexReport, item: NewItem, result: Put | ReelvecError) -> None:
    if isinstance(result, ReelvecError):
        reason = result.reason if isinstance(result, MediaError) else str(result)
        report.failed.append(Failure(str(item.id), reason))
    elif result is Put.UNCHANGED:
        report.unchanged += 1
    else:
        report.added += 1


def _parse_shard(shard: str | None) -> Shard | None:
    return Shard.parse(shard) if shard else None


def _distinct(texts: str | Iterable[str]) -> list[str]:
    return list(dict.fromkeys(text_list(texts)))


def _checked_k(k: int) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r}")
    return int(k)
