"""What a run is asked to do: the user's `Suite`, and the `TaskSpec` that each task gets from it.

Planning reads the annotation files, and loads no model. Whatever the user names is either used
or refused here, before any work: no default stands in for it, and nothing is silently dropped.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import get_args

from reelvec.errors import InputError, ModelError
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.datasets.user import (
    describe_classes,
    read_descriptions,
    read_user_dataset,
)
from reelvec.evals.video.tasks import OPTIONS, TASKS, SplitName, TaskData, TaskDefinition, TaskItem
from reelvec.io.reading import path_list, text_list
from reelvec.media import check_frame_count
from reelvec.media.sampling import Sampling
from reelvec.models import names
from reelvec.runtimes.captioner import is_captioner
from reelvec.runtimes.selection import PrecisionName, Request, RuntimeName, check_option

_TASKS_WITH_SPLITS = (TASKS["ucf101"], TASKS["hmdb51"])
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|inutes?|ins?|econds?|ecs?)?\s*"


@dataclass(frozen=True)
class Suite:
    """The settings of one run of the video suite.

    A path may be given as text, and a list of one as that one value.

    Attributes:
        data: The folder that holds a folder for each standard dataset.
        tasks: The standard tasks to run, such as `ucf101`. With `data` and no `tasks`, all run.
        datasets: Your own datasets: folders of class folders, or CSV or xlsx tables.
        models: Dual encoders and captioners. Captioners take the caption tasks, and dual encoders
            the rest. If none is named, the default model and `blip2` run.
        frames: The numbers of frames to sample from each video; each is scored apart. By default
            16, and 32 for DiDeMo.
        options: Other ways to score, each reported beside the paper's way: `ensemble`,
            `descriptions`, `centred`, `frame-norm`, `query-pool` and `dual-softmax`.
        descriptions: A JSON file of classes and their descriptions. It turns on the option
            `descriptions`.
        split: The split of UCF101 and HMDB51: `1`, `2`, `3`, or `all` for every video.
        limit: The most items to score for each task, as a seeded sample.
        answers: How many of the first answers of open QA's vocabulary to keep. By default all.
        budget_seconds: The time to spread over the tasks. By default every item is scored.
        seed: Decides the order of the items, and so each sample.
        dry_run: Score nothing, but list what is there and estimate the time.
        store: The folder where finished work is kept. By default it is in reelvec's cache.
        device: Where the models run, as for `Engine`. A run that names a device, a runtime or a
            precision reuses only that backend's vectors.
        runtime: The library that runs the dual encoders, as for `Engine`.
        encoding: The text encoding of the annotation files and tables.
        ray: The Ray cluster that encodes the frames, as for `Engine`. It rules out a budget.
        precision: The dual encoders' arithmetic, as for `Engine`.

    Raises:
        InputError: If a value is unknown or out of range, or if no data is named.
    """

    data: Path | None = None
    tasks: Sequence[str] = ()
    datasets: Sequence[Path] = ()
    models: Sequence[str] = ()
    frames: Sequence[int] = ()
    options: Sequence[str] = ()
    descriptions: Path | None = None
    split: SplitName = "1"
    limit: int | None = None
    answers: int | None = None
    budget_seconds: float = math.inf
    seed: int = 0
    dry_run: bool = False
    store: Path | None = None
    device: str = "auto"
    runtime: RuntimeName = "auto"
    encoding: str = "utf-8-sig"
    ray: str | None = None
    precision: PrecisionName = "auto"

    def __post_init__(self) -> None:
        self._normalise()
        self._check()

    @property
    def request(self) -> Request:
        """The backends that are asked for. PyAV decodes, since several models share each decode."""
        return Request(self.device, self.runtime, decoder="pyav", precision=self.precision)

    def _normalise(self) -> None:
        """As `Engine` does, take a text for a path, and one value for a list of them."""
        for name in ("data", "descriptions", "store"):
            path = getattr(self, name)
            if path is not None:
                object.__setattr__(self, name, Path(path))
        object.__setattr__(self, "tasks", text_list(self.tasks))
        object.__setattr__(self, "options", text_list(self.options))
        object.__setattr__(self, "models", path_list(self.models))
        object.__setattr__(self, "datasets", [Path(path) for path in path_list(self.datasets)])
        if not isinstance(self.frames, Iterable):
            object.__setattr__(self, "frames", [self.frames])

    def _check(self) -> None:
        if self.data is None and (self.tasks or not self.datasets):
            raise InputError(
                "name the folder of the datasets with --data, or your own with --dataset"
            )
        for task in self.tasks:
            check_option("task", task, tuple(TASKS))
        for option in self.options:
            check_option("option", option, tuple(OPTIONS))
        check_option("split", self.split, get_args(SplitName))
        for count in self.frames:
            check_frame_count(count)
        for name, value in (("limit", self.limit), ("answers", self.answers)):
            if value is not None and value < 1:
                raise InputError(f"--{name} must be at least 1, not {value}")
        if self.ray and math.isfinite(self.budget_seconds):
            raise InputError("a budget is planned from one machine's rates: use --limit with --ray")
        if not self.budget_seconds > 0:
            raise InputError("the budget must be more than nothing")


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as 2h, 90m or 1h30m."""
    lowered = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", lowered):
        raise InputError(f"cannot read the budget {text!r}: give it units, as in 2h, 90m or 1h30m")
    parts = re.findall(_DURATION_PART, lowered)
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)


@dataclass(frozen=True)
class TaskSpec:
    """All that one task of a run is to do: which items, by which models, in which ways."""

    data: TaskData
    items: tuple[TaskItem, ...]  # those whose video is there, in the order that they are scored
    samplings: tuple[Sampling, ...]  # one for each frame count, the smallest first
    options: tuple[str | None, ...]  # None, the paper's way, comes first
    descriptions: Mapping[str, Sequence[str]]  # by class, for the option of that name
    notes: tuple[str, ...]  # for the report
    models: tuple[str, ...] = ()  # their labels: the names as the user gave them

    @property
    def task(self) -> TaskDefinition:
        return self.data.task

    @property
    def answers(self) -> Sequence[str]:
        """The classes, or open QA's vocabulary."""
        return self.data.split.answers

    @cached_property
    def answer_indices(self) -> Mapping[str, int]:
        return {answer: index for index, answer in enumerate(self.answers)}

    def is_answerable(self, item: TaskItem) -> bool:
        """Say whether a model could be right: an open question's answer must be in `answers`."""
        return self.task.kind != "qa" or item.answer in self.answer_indices

    def path(self, item: TaskItem) -> str:
        return self.data.paths[item.video]

    def paths_to_read(self, items: Iterable[TaskItem]) -> list[str]:
        """Return, once each, the files of those items that are answerable."""
        return list(dict.fromkeys(self.path(item) for item in items if self.is_answerable(item)))


def plan_tasks(suite: Suite) -> list[TaskSpec]:
    """Read the datasets, and return the spec of each task that the suite asks for.

    Raises `InputError` for a named option, model or task that would have no part in the run.
    """
    options = list(suite.options)
    if suite.descriptions:
        options.append("descriptions")
    descriptions = read_descriptions(suite.descriptions, suite.encoding)
    specs = [_plan_task(suite, data, options, descriptions) for data in _read_datasets(suite)]

    tasks = [spec.task for spec in specs]
    if len({task.name for task in tasks}) < len(tasks):
        raise InputError("two of the rows have the same name: rename your dataset")
    _refuse_unused_settings(suite, options, tasks)
    labels = _assign_models(suite, tasks)
    return [_with_models(spec, labels[spec.task]) for spec in specs]


def _read_datasets(suite: Suite) -> Iterator[TaskData]:
    if suite.data:
        catalogue = DatasetCatalogue(suite.data, suite.split, suite.encoding)
        for name in dict.fromkeys(suite.tasks or TASKS):
            yield catalogue.find(TASKS[name])
    for path in suite.datasets:
        yield from read_user_dataset(path, suite.encoding)


def _plan_task(
    suite: Suite,
    data: TaskData,
    asked_options: Sequence[str],
    known_descriptions: Mapping[str, Sequence[str]],
) -> TaskSpec:
    """Return a task's spec, as yet without its models."""
    task = data.task
    if task.kind == "qa" and suite.answers:
        data = _with_first_answers(data, suite.answers)
    notes = [*data.split.deviations, *data.notes]

    options = [option for option in dict.fromkeys(asked_options) if task.kind in OPTIONS[option]]
    descriptions: Mapping[str, Sequence[str]] = {}
    if "descriptions" in options:
        is_users_file = suite.descriptions is not None
        descriptions = describe_classes(data.split.answers, known_descriptions, is_users_file)
        if not descriptions:
            options.remove("descriptions")
            if data.paths:
                notes.append("its classes have no descriptions; see --descriptions")

    frame_counts = sorted(set(suite.frames)) or [task.frames]
    return TaskSpec(
        data=data,
        items=tuple(_in_sample_order(data, suite.seed)[: suite.limit]),
        samplings=tuple(Sampling(count, until_us=task.until_us) for count in frame_counts),
        options=(None, *options),
        descriptions=descriptions,
        notes=tuple(notes),
    )


def _with_first_answers(data: TaskData, count: int) -> TaskData:
    split = data.split
    if count >= len(split.answers):
        return data
    deviations = (*split.deviations, f"only {count} answers")
    return replace(data, split=replace(split, answers=split.answers[:count], deviations=deviations))


def _in_sample_order(data: TaskData, seed: int) -> list[TaskItem]:
    """Shuffle the items so that any start of the list is a sample, whichever videos are there.

    A video's first item is placed by the video's name alone, so tasks tend to pick the same videos.
    Retrieval takes a query for every video before a second for any, to fill its gallery first.
    """

    def random_key(*parts: object) -> bytes:
        return hashlib.blake2b(ascii((seed, *parts)).encode(), digest_size=8).digest()

    items = [item for item in data.split.items if item.video in data.paths]
    items.sort(key=lambda item: random_key(item.video, item.text))
    items_seen: Counter[str] = Counter()
    sort_keys = []
    for item in items:
        number_in_video = items_seen[item.video]
        items_seen[item.video] += 1
        round_number = number_in_video if data.task.kind == "retrieval" else 0
        sort_keys.append((round_number, random_key(item.video, number_in_video)))
    return [items[index] for index in sorted(range(len(items)), key=sort_keys.__getitem__)]


def _refuse_unused_settings(
    suite: Suite, options: Sequence[str], tasks: Sequence[TaskDefinition]
) -> None:
    """Raise for a setting that was asked for and would change no task."""
    kinds = {task.kind for task in tasks}
    for option in options:
        if kinds.isdisjoint(OPTIONS[option]):
            its_kinds = ", ".join(OPTIONS[option])
            raise InputError(f"the option {option} is for {its_kinds} rows, and this run has none")
    if suite.answers and "qa" not in kinds:
        raise InputError("--answers is for open QA, and this run has no such row")
    if suite.split != "1" and not any(task in _TASKS_WITH_SPLITS for task in tasks):
        raise InputError("--split is for ucf101 and hmdb51, and this run has neither")


def _assign_models(
    suite: Suite, tasks: Sequence[TaskDefinition]
) -> dict[TaskDefinition, list[str]]:
    """Return the labels of each task's models.

    Raises `InputError` for a named model with no task, and a named task or dataset with no model.
    """
    if not suite.models:
        return {task: _default_models(task) for task in tasks}

    labels: dict[TaskDefinition, list[str]] = {task: [] for task in tasks}
    for label in dict.fromkeys(suite.models):
        its_tasks = _tasks_of_model(label, tasks)
        if not its_tasks:
            raise _cannot_do([label], tasks[0])
        for task in its_tasks:
            labels[task].append(label)

    datasets_with_model = {task.dataset for task in tasks if labels[task]}
    for task in tasks:
        if task.name in suite.tasks and not labels[task]:
            raise _cannot_do(suite.models, task)
        if not task.is_standard and task.dataset not in datasets_with_model:
            raise _cannot_do(suite.models, task)
    return labels


def _default_models(task: TaskDefinition) -> list[str]:
    if task.kind != "caption":
        return [names.DEFAULT_MODEL]
    # Nobody who brings their own captions for retrieval expects a captioner's download.
    return [names.DEFAULT_CAPTIONER] if task.is_standard else []


def _tasks_of_model(label: str, tasks: Sequence[TaskDefinition]) -> list[TaskDefinition]:
    """Return the tasks that a model can do: the caption tasks for a captioner, else the rest."""
    try:
        writes_captions = _writes_captions(label)
    except ModelError:
        # A model that cannot be looked up takes a default's tasks, whose lines then say why.
        return [task for task in tasks if _default_models(task)]
    return [task for task in tasks if (task.kind == "caption") == writes_captions]


def _writes_captions(label: str) -> bool:
    if paper_name := names.paper_name(label):
        return paper_name in names.PAPER_CAPTIONERS
    if label == names.DEFAULT_MODEL:
        return False
    _, _, family, _ = names.find_configuration(names.canonical_name(label))
    return is_captioner(family)


def _cannot_do(labels: Sequence[str], task: TaskDefinition) -> InputError:
    if task.kind == "caption":
        needed = f"a captioner, such as {names.DEFAULT_CAPTIONER} or a chat model that takes images"
    else:
        needed = (
            f"a dual encoder, such as {names.DEFAULT_MODEL}; "
            "captioners and chat models take the caption rows only"
        )
    return InputError(f"{' and '.join(labels)} cannot do {task.name}, which needs {needed}")


def _with_models(spec: TaskSpec, labels: Sequence[str]) -> TaskSpec:
    if labels:
        return replace(spec, models=tuple(labels))
    needed = "captioner" if spec.task.kind == "caption" else "dual encoder"
    return replace(spec, notes=(*spec.notes, f"no {needed} was named"))
