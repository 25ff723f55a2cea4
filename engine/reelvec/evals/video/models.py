"""The models of a run: how they are opened, the slow work that they do, and their faults.

Slow work reads no clock. It is a generator, typed `Work`, that yields an `Activity` before each
batch to say what the time until its next yield goes on. The scheduler times the batches, and ends
a step by closing the generator. So a generator must yield only where all that it has finished is
stored, and nothing is lost if it never resumes.
"""

import sqlite3
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, ReelvecError, StoreError, first_line
from reelvec.evals.video.suite import Suite, TaskSpec
from reelvec.io.cache import ResultCache
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models import names
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Advance, Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.text import PackedTextEncoder, TextEncoder
from reelvec.store.frames import StoredFrames
from reelvec.store.writer import open_writer


class Activity(NamedTuple):
    """What slow work is about to do. The scheduler stops it only before a `working` batch."""

    kind: Literal["loading", "working", "scoring"]
    charged_to: tuple[str, ...] = ()  # tasks that share the time, in place of the running one


LOADING = Activity("loading")
WORKING = Activity("working")
SCORING = Activity("scoring")
_T = TypeVar("_T")
Work = Generator[Activity, None, _T]


class SuiteModel:
    """A dual encoder, with the frame vectors and text vectors that the suite has kept of it.

    Each tower is loaded when there is first something for it to encode.
    """

    def __init__(self, encoder: Encoder, folder: Path, cache: ResultCache) -> None:
        """Open the model's frame store, which is in `folder` under a name made from its recipe."""
        self.encoder = encoder
        self.name = encoder.name
        self.card = encoder.card
        self.texts_encoded = 0
        self._cache = cache
        self._is_image_tower_loaded = False
        self._is_text_tower_loaded = False

        # A run that names a backend is there to measure it, and takes no other's vectors.
        is_measured = encoder.request.names_backend
        frame_backends = encoder.plan.image_backends if is_measured else None
        backends = self.backends if is_measured else None
        # All that decides a text's vector or an answer, as a part of its key in the cache.
        self.cache_key = names.digest_of([self.card.recipe, asdict(self.card.text), backends])

        with ExitStack() as stack:
            store = stack.enter_context(open_writer(folder / names.digest_of(self.card.recipe)))
            with store.transaction():
                store.adopt(self.card, DEFAULT_FRAMES)
            self.frames = StoredFrames(store, self.card.recipe, frame_backends)
            stack.enter_context(closing(self.frames))
            self._open_store = stack.pop_all()

    def __enter__(self) -> "SuiteModel":
        return self

    def __exit__(self, *error: Any) -> None:
        self._open_store.__exit__(*error)

    @property
    def backends(self) -> list[str]:
        """The names of the backends of its frames, and of its texts if those have eight bits.

        Choosing them may take a trial. A causal text tower is packed, and then has fp32.
        """
        frames = self.encoder.plan.image_backends
        texts = self.encoder.text_backend
        has_int8_texts = texts.is_int8 and self.card.text.is_siglip
        return [*frames, f"{texts.name} for texts"] if has_int8_texts else frames

    def count_frame_gflops(self) -> Work[float]:
        """Return the image tower's arithmetic for one frame, a cost that no machine changes."""
        operations = self._cache.get("operations", self.card.recipe)
        if operations is None:
            yield LOADING
            operations = self.encoder.model.load().frame_operations()
            self._cache.put(operations, "operations", self.card.recipe)
        return float(operations / 1e9)

    def load_image_tower(self) -> Work[None]:
        """Load the image tower, and raise `ModelError` if its vectors could not be stored.

        Left to the pipeline, such a tower would fail each video for all the models.
        """
        if self._is_image_tower_loaded:
            return
        yield LOADING
        for backend in self.encoder.plan.backends:
            runtime = self.encoder.runtime(backend)
            runtime.load_image_tower()
        size = self.card.preprocess
        grey_frame = np.full((1, size.height, size.width, 3), 128, np.uint8)
        vector = runtime.encode_images(grey_frame)
        if not np.abs(vector).max() <= np.finfo(np.float16).max:
            raise ModelError("its frame vectors are not finite in 16 bits")
        self._is_image_tower_loaded = True

    @property
    def text_tower(self) -> TextEncoder:
        return self.encoder.text_encoder(packed=True)

    def load_text_tower(self) -> Work[TextEncoder]:
        if not self._is_text_tower_loaded:
            yield LOADING
            self.text_tower.embed([""])  # the first call loads the weights
            self._is_text_tower_loaded = True
        return self.text_tower

    def missing_texts(self, texts: Sequence[str]) -> list[str]:
        """Return, once each, the texts whose vectors are not kept."""
        distinct = dict.fromkeys(texts)
        return [text for text in distinct if not self._cache.get("text", self.cache_key, text)]

    def encode_texts(self, texts: Sequence[str], progress: Progress) -> Work[None]:
        """Encode and keep the vectors of those texts that have none yet."""
        missing = sorted(self.missing_texts(texts))  # neighbours then share their prefixes
        if not missing:
            return
        tower = yield from self.load_text_tower()
        with progress.stage("Encoding texts", len(missing), "texts") as advance:
            for start in range(0, len(missing), tower.batch_size):
                yield WORKING
                batch = missing[start : start + tower.batch_size]
                for text, vector in zip(batch, tower.embed(batch), strict=True):
                    self._cache.put(vector.tobytes(), "text", self.cache_key, text)
                self._cache.commit()
                self.texts_encoded += len(batch)
                advance(len(batch))

    def text_vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return the unit vectors [N, D] of texts that `encode_texts` has kept."""
        data = b"".join(self._cache.get("text", self.cache_key, text) for text in texts)
        return np.frombuffer(data, np.float32).reshape(len(texts), self.card.dimension)

    def encode_answers(
        self,
        questions: Sequence[str],
        answers: Sequence[str],
        use: Callable[[str, Any], None],
        progress: Progress,
    ) -> Work[None]:
        """Encode each question with every answer, and give `use` the question and those vectors.

        The vectors are [answers, D], in a torch tensor if they are on a GPU. They are too many to
        keep, so `use` must keep what it makes of them.
        """
        if not questions:
            return
        tower = yield from self.load_text_tower()
        with progress.stage("Answering", len(questions), "questions") as advance:

            def count(texts: float) -> None:
                self.texts_encoded += int(texts)
                advance(texts / len(answers))

            if isinstance(tower, PackedTextEncoder):
                each_questions_vectors = tower.embed_answers(questions, answers, count)
                for question in questions:
                    yield WORKING
                    use(question, next(each_questions_vectors))
            else:
                for question in questions:
                    vectors = yield from _encode_padded_answers(tower, question, answers, count)
                    use(question, vectors)


def _encode_padded_answers(
    tower: TextEncoder, question: str, answers: Sequence[str], count: Advance
) -> Work[NDArray[np.float32]]:
    """Encode one question's answers in batches, since all of them can take half a minute."""
    batches: list[NDArray[np.float32]] = []
    for start in range(0, len(answers), tower.batch_size):
        yield WORKING
        batches += tower.embed_answers([question], answers[start : start + tower.batch_size], count)
    return np.concatenate(batches)


OpenModel = SuiteModel | Captioner


@dataclass(frozen=True)
class ModelDescription:
    """What a report says of a model."""

    name: str
    recipe: str
    backends: list[str]


def describe_model(model: OpenModel, has_scores: bool) -> ModelDescription:
    """Describe a model. A dual encoder without scores lists no backends, to save their trial."""
    if isinstance(model, Captioner):
        return ModelDescription(model.name, model.recipe, [f"transformers/{model.device}"])
    backends = model.backends if has_scores else []
    return ModelDescription(model.card.pinned_name, model.card.recipe, backends)


class TaskModels(NamedTuple):
    """A task's models by label: those that opened, and why each of the others did not."""

    opened: dict[str, OpenModel]
    problems: dict[str, str]


class ModelPool:
    """Opens each model of a run once, for all the tasks that use it. `stack` closes the stores."""

    def __init__(
        self, suite: Suite, folder: Path, cache: ResultCache, progress: Progress, stack: ExitStack
    ) -> None:
        self.dual_encoders: list[SuiteModel] = []
        self._suite = suite
        self._folder = folder
        self._cache = cache
        self._progress = progress
        self._stack = stack
        # By label and whether it must write captions: the model, or why it did not open.
        self._opened: dict[tuple[str, bool], OpenModel | str] = {}

    def open_for(self, spec: TaskSpec) -> TaskModels:
        """Open a task's models, unless it has no items for them."""
        models = TaskModels(opened={}, problems={})
        if not spec.items:
            return models
        writes_captions = spec.task.kind == "caption"
        for label in spec.models:
            key = label, writes_captions
            if key not in self._opened:
                self._opened[key] = self._open(label, writes_captions)
            model = self._opened[key]
            if isinstance(model, str):
                models.problems[label] = model
            else:
                models.opened[label] = model
        return models

    def _open(self, label: str, writes_captions: bool) -> OpenModel | str:
        """Return the model, or why it did not open."""
        name = _with_checkpoint(label, self._suite.data)
        try:
            if writes_captions:
                return Captioner(name, self._suite.request, self._progress)
            return self._open_dual_encoder(name)
        except ModelError as error:
            return str(error)

    def _open_dual_encoder(self, name: str) -> SuiteModel:
        encoder = Encoder(EmbeddingModel(name, self._progress), self._suite.request, self._progress)
        for model in self.dual_encoders:
            if model.card.recipe == encoder.card.recipe:
                return model  # one model under two names
        model = self._stack.enter_context(SuiteModel(encoder, self._folder, self._cache))
        self.dual_encoders.append(model)
        return model


def _with_checkpoint(label: str, data: Path | None) -> str:
    """Turn a bare name such as slip into slip:FILE, if the authors' file is in DATA/models."""
    if not data or label.lower() not in names.CHECKPOINTS:
        return label
    pattern, _ = names.CHECKPOINTS[label.lower()]
    files = list((data / "models").glob(pattern))
    return f"{label}:{files[0]}" if len(files) == 1 else label


@contextmanager
def on_model_fault(record: Callable[[str], object]) -> Iterator[None]:
    """Catch a model's failure, pass its cause to `record`, and go on after the block.

    A failing model thus costs only its own lines of the report. A failing store ends the run.
    """
    try:
        yield
    except (StoreError, sqlite3.Error, AssertionError):
        raise
    except ReelvecError as error:
        record(first_line(error))
    except Exception as error:  # noqa: BLE001 (each runtime has errors of its own)
        record(f"{type(error).__name__}: {first_line(error)}")
