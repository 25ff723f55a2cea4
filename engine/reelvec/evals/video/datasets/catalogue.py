"""The suite's rows under `--data`: where each dataset is, how it is read, and where to get it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from reelvec.errors import InputError
from reelvec.evals.video.datasets import actions, didemo, msrvtt, msvd, tgif
from reelvec.evals.video.datasets.annotations import Folder, MissingFile, one_spelling
from reelvec.evals.video.tasks import Split, SplitName, TaskDefinition
from reelvec.io.tables import plain_name

_READERS: dict[str, Callable[[Folder, SplitName], Split]] = {
    "k700": actions.k700,
    "ucf101": actions.ucf101,
    "hmdb51": actions.hmdb51,
    "msrvtt-retrieval": msrvtt.retrieval,
    "msvd-retrieval": msvd.retrieval,
    "didemo-retrieval": didemo.retrieval,
    "msrvtt-qa": msrvtt.qa,
    "msvd-qa": msvd.qa,
    "tgif-transition": tgif.transition,
    "tgif-action": tgif.action,
    "tgif-frame": tgif.frame,
    "msrvtt-mc": msrvtt.multiple_choice,
    "msrvtt-caption": msrvtt.captions,
    "msvd-caption": msvd.captions,
}
_SOURCES = {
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
_USUAL_ITEMS: dict[str, Sequence[int]] = {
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
_CLIP_NAMES = {  # the group names the recording that a clip was cut from
    "ucf101": r"(.+_g\d+)_c\d+",
    "hmdb51": r"(.+)_[a-z]+_[a-z]+_np\d+_[a-z]+_[a-z]+_\d+",
    "msvd": r"(.+)_\d+_\d+",
}
_QA_SOURCE = "github.com/xudejing/video-question-answering"
_ANNOTATION_SOURCES = {
    "msrvtt-qa": _QA_SOURCE,
    "msvd-qa": _QA_SOURCE,
    "msrvtt-mc": "github.com/jayleicn/ClipBERT",
}


@dataclass
class TaskData:
    """A task's items, and the file of each video that is there. With a `problem` it cannot run."""

    task: TaskDefinition
    split: Split
    paths: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    damaged: bool = False  # the problem is in a file that is there

    @property
    def missing(self) -> list[str]:
        return list(dict.fromkeys(i.video for i in self.split.items if i.video not in self.paths))


class DatasetCatalogue:
    def __init__(self, data: Path, split: SplitName, encoding: str) -> None:
        if not data.is_dir():
            raise InputError(f"there is no folder {data}")
        self._data, self._split, self._encoding = data, split, encoding
        self._folders: dict[str, Folder] = {}

    def find(self, task: TaskDefinition) -> TaskData:
        folder, source = self._folder(task.dataset), _SOURCES[task.dataset]
        place = self._data / task.dataset
        unpack = f"; unpack {folder.packed[0]}" if folder.packed else ""
        try:
            found = TaskData(task, _READERS[task.name](folder, self._split))
            if not found.split.items:
                raise InputError(f"the test list of {task.name} in {place} is empty")
            if task.kind == "qa":
                split = found.split
                split.items, split.answers = one_spelling(split.items, split.answers)
                if not split.answers:
                    raise InputError(f"the vocabulary of {task.name} in {place} is empty")
            self._find_videos(found, folder)
        except MissingFile as error:
            source = _ANNOTATION_SOURCES.get(task.name, source)
            return TaskData(task, Split([]), problem=f"{error} from {place}: see {source}{unpack}")
        except InputError as error:
            return TaskData(task, Split([]), problem=str(error), damaged=True)
        if form := _CLIP_NAMES.get(task.dataset):
            clips = ((item, re.fullmatch(form, item.video)) for item in found.split.items)
            found.split.items = [replace(i, source=clip[1]) if clip else i for i, clip in clips]
        count, usual = len(found.split.items), _USUAL_ITEMS[task.name]
        if count not in usual and not (task.kind == "recognition" and found.split.changes):
            found.split.changes.append(
                f"its list has {count:,} items, and the usual one {usual[0]:,}"
            )
        if not found.paths:
            found.problem = f"none of its videos is in {place}: see {source}{unpack}"
        return found

    def _folder(self, dataset: str) -> Folder:
        """Take each folder whose name starts like the dataset's: MSR-VTT and msrvtt_data, say."""
        if dataset not in self._folders:
            starts = (dataset, "k700") if dataset == "kinetics700" else (dataset,)
            inside = sorted(path for path in self._data.iterdir() if path.is_dir())
            roots = [path for path in inside if plain_name(path.name).startswith(starts)]
            if not roots and plain_name(self._data.resolve().name).startswith(starts):
                roots = [self._data]
            self._folders[dataset] = Folder(roots, self._encoding)
        return self._folders[dataset]

    def _find_videos(self, found: TaskData, folder: Folder) -> None:
        names = _namer(found.task.dataset, folder)
        variants = {item.video: names(item.video) for item in found.split.items}
        # A short name that two videos share, as two clips of one YouTube video do, tells nothing.
        uses = Counter(name.casefold() for listed in variants.values() for name in set(listed))
        doubled = []
        for video, listed in variants.items():
            if files := folder.videos.find(
                n for n in listed if n == video or uses[n.casefold()] == 1
            ):
                found.paths[video] = files[0]
                doubled += files[1:2]
        if doubled:
            found.notes.append(f"{len(doubled)} videos are there twice; {doubled[0]} is not used")


def _namer(dataset: str, folder: Folder) -> Callable[[str], list[str]]:
    if dataset == "msvd" and folder.has("youtube_mapping.txt"):
        numbers = {name: number for number, name in msvd.youtube_names(folder).items()}
        return lambda video: [video, numbers.get(video, video)]
    return {
        "kinetics700": actions.kinetics_names,
        "ucf101": actions.class_folder_names,
        "hmdb51": actions.class_folder_names,
        "didemo": didemo.flickr_names,
    }.get(dataset, lambda video: [video])
