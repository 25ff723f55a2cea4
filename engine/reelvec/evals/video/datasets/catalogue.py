"""`DatasetCatalogue`, which finds each standard task's annotations and videos under `--data`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reelvec.errors import InputError
from reelvec.evals.video.datasets.annotations import DatasetFiles, MissingAnnotations, unify_case
from reelvec.evals.video.datasets.readers import read_split, video_namer
from reelvec.evals.video.tasks import Split, SplitName, TaskData, TaskDefinition, TaskItem
from reelvec.io.tables import plain_name

_DATASET_SOURCES = {
    "kinetics700": "github.com/cvdfoundation/kinetics-dataset",
    "ucf101": "crcv.ucf.edu (UCF101.rar and its train and test splits)",
    "hmdb51": "serre-lab.clps.brown.edu (hmdb51_org.rar and test_train_splits.rar)",
    "msrvtt": "robots.ox.ac.uk/~maxbain/frozen-in-time/data/MSRVTT.zip, with the lists in "
    "CLIP4Clip's msrvtt_data.zip",
    "msvd": "cs.utexas.edu/users/ml/clamp/videoDescription, with the lists in CLIP4Clip's "
    "msvd_data.zip",
    "didemo": "github.com/LisaAnne/LocalizingMoments",
    "tgif": "github.com/YunseokJANG/tgif-qa",
}
_ANNOTATION_SOURCES = {  # by task, where they do not come with the videos
    "msrvtt-qa": "github.com/xudejing/video-question-answering",
    "msvd-qa": "github.com/xudejing/video-question-answering",
    "msrvtt-mc": "github.com/jayleicn/ClipBERT",
}
_USUAL_ITEM_COUNTS: dict[str, Sequence[int]] = {  # a second count is another well-known copy's
    "k700": (34_198, 33_909),
    "ucf101": (3_783,),
    "hmdb51": (1_530,),
    "msrvtt-retrieval": (1_000,),
    "msvd-retrieval": (27_763,),
    "didemo-retrieval": (1_037, 1_004),
    "msrvtt-qa": (72_820, 72_821),
    "msvd-qa": (13_157,),
    "tgif-transition": (6_232,),
    "tgif-action": (2_274,),
    "tgif-frame": (13_691,),
    "msrvtt-mc": (2_990,),
    "msrvtt-caption": (2_990,),
    "msvd-caption": (670,),
}
_CLIP_NAME_PATTERNS = {  # by dataset; the group is the recording that the clip was cut from
    "ucf101": r"(.+_g\d+)_c\d+",
    "hmdb51": r"(.+)_[a-z]+_[a-z]+_np\d+_[a-z]+_[a-z]+_\d+",
    "msvd": r"(.+)_\d+_\d+",
}


class DatasetCatalogue:
    """The standard datasets in one folder. Each is listed once, however many tasks use it."""

    def __init__(self, data: Path, split: SplitName, encoding: str) -> None:
        if not data.is_dir():
            raise InputError(f"there is no folder {data}")
        self._data = data
        self._split = split
        self._encoding = encoding
        self._datasets: dict[str, DatasetFiles] = {}

    def find(self, task: TaskDefinition) -> TaskData:
        """Return what is there for a task. A missing or bad file is its `problem`, not an error."""
        files = self._files_of(task.dataset)
        folder = self._data / task.dataset
        try:
            split = self._read_split(task, files)
            paths, notes = _find_videos(task.dataset, split.items, files)
        except MissingAnnotations as error:
            source = _ANNOTATION_SOURCES.get(task.name, _DATASET_SOURCES[task.dataset])
            problem = f"{error} from {folder}: {_how_to_get(source, files)}"
            return TaskData(task, Split([]), problem=problem)
        except InputError as error:
            return TaskData(task, Split([]), problem=str(error), is_damaged=True)

        split = replace(
            split,
            items=_with_recordings(task.dataset, split.items),
            deviations=(*split.deviations, *_size_deviations(task, split)),
        )
        if not paths:
            advice = _how_to_get(_DATASET_SOURCES[task.dataset], files)
            return TaskData(task, split, problem=f"none of its videos is in {folder}: {advice}")
        return TaskData(task, split, paths, notes)

    def _files_of(self, dataset: str) -> DatasetFiles:
        if dataset not in self._datasets:
            self._datasets[dataset] = DatasetFiles(self._folders_of(dataset), self._encoding)
        return self._datasets[dataset]

    def _folders_of(self, dataset: str) -> list[Path]:
        """Return each folder whose name starts like the dataset's: MSR-VTT and msrvtt_data, say."""
        prefixes = (dataset, "k700") if dataset == "kinetics700" else (dataset,)
        subfolders = sorted(path for path in self._data.iterdir() if path.is_dir())
        folders = [path for path in subfolders if plain_name(path.name).startswith(prefixes)]
        if not folders and plain_name(self._data.resolve().name).startswith(prefixes):
            return [self._data]  # the user named the dataset's own folder
        return folders

    def _read_split(self, task: TaskDefinition, files: DatasetFiles) -> Split:
        folder = self._data / task.dataset
        split = read_split(task.name, files, self._split)
        if not split.items:
            raise InputError(f"the test list of {task.name} in {folder} is empty")
        if task.kind != "qa":
            return split
        items, answers = unify_case(split.items, split.answers)
        if not answers:
            raise InputError(f"the vocabulary of {task.name} in {folder} is empty")
        return replace(split, items=items, answers=answers)


def _how_to_get(source: str, files: DatasetFiles) -> str:
    if files.archives_to_unpack:
        return f"see {source}; unpack {files.archives_to_unpack[0]}"
    return f"see {source}"


def _find_videos(
    dataset: str, items: Sequence[TaskItem], files: DatasetFiles
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the file of each video that is there, and a note if any is there twice."""
    list_names = video_namer(dataset, files)
    videos = dict.fromkeys(item.video for item in items)
    file_names = {video: list_names(video) for video in videos}
    # A short name that two videos share, as two clips of one YouTube video do, tells nothing.
    uses = Counter(name.casefold() for names in file_names.values() for name in set(names))

    paths = {}
    unused_copies = []
    for video, names in file_names.items():
        telling_names = (name for name in names if name == video or uses[name.casefold()] == 1)
        copies = files.videos.find(telling_names)
        if copies:
            paths[video] = copies[0]
        if len(copies) > 1:
            unused_copies.append(copies[1])
    if not unused_copies:
        return paths, ()
    return paths, (f"{len(unused_copies)} videos are there twice; {unused_copies[0]} is not used",)


def _with_recordings(dataset: str, items: Sequence[TaskItem]) -> Sequence[TaskItem]:
    """Set the `source` of each item whose video's name tells what it was cut from."""
    if dataset not in _CLIP_NAME_PATTERNS:
        return items
    traced = []
    for item in items:
        match = re.fullmatch(_CLIP_NAME_PATTERNS[dataset], item.video)
        traced.append(replace(item, source=match[1]) if match else item)
    return traced


def _size_deviations(task: TaskDefinition, split: Split) -> list[str]:
    """Return a deviation if the test list has an unusual number of items, and otherwise none."""
    count = len(split.items)
    usual_counts = _USUAL_ITEM_COUNTS[task.name]
    is_another_split = task.kind == "recognition" and split.deviations
    if count in usual_counts or is_another_split:
        return []
    return [f"its list has {count:,} items, and the usual one {usual_counts[0]:,}"]
