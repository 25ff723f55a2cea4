"""A report's files are for sharing, so they say nothing of where things lie on this machine."""

import copy
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reelvec.evals.video.datasets.annotations import short_names
from reelvec.evals.video.row import Row
from reelvec.evals.video.suite import Suite
from reelvec.models.names import checkpoint_file
from reelvec.system import cache_folder

# Of an absolute path. Only quotes show where one with spaces ends.
_FOLDERS = re.compile(r"""(?<=['"])/[^'"\n]*/|(?<![^\s'"(\[=:])/(?:[^\s'"/]+/)+""")


class Names:
    def __init__(self, suite: Suite, rows: Iterable[Row]) -> None:
        files = {label: path for label in suite.models if (path := _model_path(label))}
        self._models = _model_names(suite.models, files)
        self._videos = {path: video for row in rows for video, path in row.found.paths.items()}
        places = {Path.home(): "~", cache_folder(): "CACHE", suite.store: "STORE"}
        places |= {own.parent: "." for own in suite.datasets if not own.is_dir()}
        places |= {own: own.resolve().name for own in suite.datasets} | {suite.data: "DATA"}
        self._texts = {
            spelling: name
            for path, name in places.items()
            if path
            for spelling in (str(path), os.path.abspath(path))
        }
        for label, path in files.items():
            self._texts |= dict.fromkeys((label, path), self._models[label])
        # A name with no folder in it tells nothing, and may be a word of the message.
        known = sorted((text for text in self._texts if "/" in text[:-1]), key=len, reverse=True)
        self._known = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, known))})(?![\w-])")

    def model(self, label: str) -> str:
        return self._models.get(label, label)

    def text(self, message: str) -> str:
        """Shorten the paths in a message. Of one that a library names, the last part is kept."""
        message = self._known.sub(lambda match: self._texts[match[0]], message)
        return _FOLDERS.sub("", re.sub(r"(?<!\w)~/", "/~/", message))

    def report(self, report: dict[str, Any]) -> dict[str, Any]:
        report = copy.deepcopy(report)
        for line in report["rows"]:
            line["model"] = line["model"] and self.model(line["model"])
            line["problem"] = line["problem"] and self.text(line["problem"])
            line["notes"] = list(map(self.text, line["notes"]))
        for each in report["comparisons"]:
            each["model"], each["rival"] = self.model(each["model"]), self.model(each["rival"])
        for each in report["failed"]:
            each["path"], each["reason"] = self._videos[each["path"]], self.text(each["reason"])
        report["damaged"] = list(map(self.text, report["damaged"]))
        report["models"] = {
            self.model(label): model | {"name": self.text(model["name"])}
            for label, model in report["models"].items()
        }
        return report


def _model_path(label: str) -> str | None:
    if named := checkpoint_file(label):
        return str(named[1])
    path = os.path.expanduser(label)
    is_path = os.path.isdir(path) or label.startswith((".", "~", "/")) or label.count("/") > 1
    return os.path.abspath(path) if is_path else None


def _model_names(labels: Iterable[str], files: dict[str, str]) -> dict[str, str]:
    """Two spellings of one folder are still two lines of the report."""
    short, names = short_names(files.values()), {label: label for label in labels}
    for label, path in files.items():
        name = short[path]
        while name in (other for own, other in names.items() if own != label):
            name += "'"
        names[label] = name
    return names
