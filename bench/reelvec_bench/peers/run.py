"""Run the scenarios of `reelvec bench peers`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.models.names import find_source
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures import models as tiny
from reelvec_bench.peers import embedding, preset, reading, scaling
from reelvec_bench.peers.process import Field
from reelvec_bench.running import run_on_clips, shown_name
from reelvec_bench.settings import PEER_SCENARIOS, Settings
from reelvec_bench.workload import Workload

Result = dict[str, Any]
VIT_B_32 = tiny.VIT_B_16 | {"patch_size": 32}


@dataclass(frozen=True)
class Rivals:
    python: str
    names: Sequence[str]  # empty for all


@dataclass(frozen=True)
class _Bench:
    work: Workload
    settings: Settings
    rivals: Rivals
    labels: Sequence[str]
    scratch: Path

    def reading(self) -> Result:
        clips = self.work.clips
        files = {"the clips": clips}
        files |= {k: [str(v)] for k, v in footage.long_files(clips, self.scratch).items()}
        with self._field(reading.DECODERS) as field:
            given = self.work.frames, self.settings.repeats, self.scratch
            return reading.race_decoders(field, files, *given)

    def files(self) -> Result:
        random = str(tiny.save_random_clip(self.scratch / "ViT-B-32", VIT_B_32, 512))
        models = {shown_name(self.work.model_name): self.work.model_name}
        models["ViT-B/32, random weights"] = random
        large = footage.in_1080p(self.work.clips, self.scratch / "1080p")
        results: Result = {"races": {}, "versions": {}, "absent": {}}
        for title, model in models.items():
            with self._field(embedding.encoders(model)) as field:
                for kind, clips in (("short clips", self.work.clips), ("1080p", large)):
                    work = replace(self.work, model_name=model, clips=clips)
                    race = embedding.race_files(field, work, self.settings.repeats, self.scratch)
                    results["races"][f"{title}, {kind}"] = race
            results["versions"] |= field.versions
            results["absent"] |= field.absent
        return results

    def fast(self) -> Result:
        every = embedding.encoders(self.work.model_name)
        with self._field(
            {n: k for n, k in every.items() if _family(n) in ("transformers", "openvino")}
        ) as field:
            result = preset.short_clips(field, self.work, self.settings.repeats)
        return result | {"absent": field.absent}

    def accuracy(self) -> Result:
        if not self.labels:
            return {"absent": {"accuracy": "it needs --labels, and clips in folders named by them"}}
        return preset.accuracy(self.work, self.settings.paths, self.labels)

    def talk(self) -> Result:
        return preset.talk(self.work, bool(self.labels), self.settings.repeats, self.scratch)

    def scaling(self) -> Result:
        return scaling.growth(self.settings.repeats, self.scratch)

    def _field(self, kinds: Mapping[str, tuple[Any, ...]]) -> Field:
        names = self.rivals.names
        chosen = {n: kind for n, kind in kinds.items() if not names or _family(n) in names}
        return Field(self.rivals.python, chosen)


def run_peers(
    settings: Settings, names: Sequence[str], rivals: Rivals, labels: Sequence[str]
) -> Result:
    known = list(dict.fromkeys(map(_family, [*reading.DECODERS, *embedding.encoders("")])))
    if unknown := [name for name in rivals.names if name not in known]:
        raise InputError(f"unknown peer {unknown[0]!r}: choose from {', '.join(known)}")
    if not shutil.which(rivals.python):
        raise InputError(f"cannot run the peers with {rivals.python}: no such program")
    if labels:
        preset.labelled_files(settings.paths, labels)  # fails now, and not half an hour on

    def make(clips: list[str], scratch: Path) -> _Bench:
        work = Workload(settings.model, clips, settings.frames, "cpu", settings.runtime)
        if find_source(work.model.card.pinned_name).layout != "transformers":
            raise InputError(f"the peers need a transformers model, and not {settings.model}")
        return _Bench(work, settings, rivals, labels, scratch)

    return run_on_clips("peers", PEER_SCENARIOS, names, settings, {"peers": rivals.names}, make)


def _family(name: str) -> str:
    return name.partition(",")[0]
