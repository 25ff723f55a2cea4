"""The rivals, each as a careful user would run it. Nothing here uses reelvec.

As a program it holds one rival: JSON requests come on stdin, and replies go to stdout.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

Setting = tuple[int, int]  # how many clips are encoded at once, and the frames in a batch
_OPEN_CLIP = {("siglip", 16): "ViT-B-16-SigLIP", ("clip", 16): "ViT-B-16", ("clip", 32): "ViT-B-32"}


class Rival:
    package: str

    def version(self) -> str:
        return version(self.package)

    def close(self) -> None:
        pass


class Torchcodec(Rival):
    package = "torchcodec"

    def __init__(self, seek_mode: str) -> None:
        torch.set_num_threads(1)
        self._seek_mode, self._read = seek_mode, import_module("plain").read_frames

    def read(self, paths: list[str], count: int, keep: str | None = None) -> None:
        for path in paths:
            pixels = self._frames(path, count)
        if keep:
            np.save(keep, pixels)

    def _frames(self, path: str, count: int) -> Any:
        return self._read(path, count, self._seek_mode).permute(0, 2, 3, 1).numpy()


class Decord(Torchcodec):
    package = "decord"

    def __init__(self) -> None:
        self._decord = import_module("decord")

    def _frames(self, path: str, count: int) -> Any:
        reader = self._decord.VideoReader(path, num_threads=1)
        picks = [len(reader) * (2 * span + 1) // (2 * count) for span in range(count)]
        return reader.get_batch(picks).asnumpy()


class Transformers(Rival):
    """torchcodec decodes beside the encoder, and the model's own processor resizes."""

    package = "transformers"

    def __init__(self, model: str, cores: int) -> None:
        import transformers

        self.cores, self._read = cores, import_module("plain").read_frames
        self.processor = transformers.AutoImageProcessor.from_pretrained(model)
        network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
        self.config, self.tower = network.config, _Tower(network).requires_grad_(False).eval()

    def settings(self) -> list[Setting]:
        return [(1, 16), (self.cores, 4), (self.cores, 8)]

    def encoder(self, lanes: int, batch: int) -> Callable[[torch.Tensor], Any]:
        return self.tower

    def embed(self, paths: list[str], frames: list[int], setting: Setting) -> Any:
        lanes, batch = setting
        torch.set_num_threads(self.cores // lanes)
        encoder = self.encoder(lanes, batch)

        def load(path: str, count: int) -> Any:
            pixels = self._read(path, count, "approximate")
            return self.processor(pixels, return_tensors="pt").pixel_values

        @torch.no_grad()
        def encode(pixels: torch.Tensor) -> Any:
            return np.concatenate([encoder(part) for part in pixels.split(batch)]).mean(0).tolist()

        with ThreadPoolExecutor(self.cores) as pool:
            if lanes == 1:
                return list(map(encode, pool.map(load, paths, frames)))
            return list(pool.map(lambda *clip: encode(load(*clip)), paths, frames))


class _Tower(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.network.get_image_features(pixel_values=pixels).pooler_output


class OpenClip(Transformers):
    """The same architecture with random weights, so its vectors say nothing."""

    package = "open-clip-torch"

    def __init__(self, model: str, cores: int) -> None:
        import open_clip

        super().__init__(model, cores)
        vision = self.config.vision_config
        name = _OPEN_CLIP.get((self.config.model_type, vision.patch_size))
        if not name or (vision.hidden_size, vision.image_size) != (768, 224):
            raise ValueError("it is raced on ViT-B at 224 pixels only")
        self.tower = open_clip.create_model(name).visual.requires_grad_(False).eval()

    def embed(self, paths: list[str], frames: list[int], setting: Setting) -> None:
        super().embed(paths, frames, setting)


class Compiled(Transformers):
    package = "torch"

    def settings(self) -> list[Setting]:
        """One setting, since each takes minutes to compile."""
        return [(self.cores, 4)]

    def encoder(self, lanes: int, batch: int) -> Callable[[torch.Tensor], Any]:
        if not hasattr(self, "_compiled"):
            config: Any = import_module("torch._inductor.config")
            config.freezing = True  # as an option of `compile` it comes too late for the tracer
            self._compiled = torch.compile(self.tower, dynamic=False, mode="max-autotune")
            with torch.no_grad():  # here, since compiling is not safe in several threads
                self._compiled(_blank(self.config, batch))
        return self._compiled


class OpenVino(Transformers):
    package = "openvino"

    def __init__(self, model: str, cores: int, precision: str) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        super().__init__(model, cores)
        self._core, self._precision = openvino.Core(), precision
        able = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "bf16" and "BF16" not in able:
            raise ValueError("this CPU has no bf16 instructions")
        blank = _blank(self.config, 2)
        shape = [-1, *blank.shape[1:]]
        self._graph = openvino.convert_model(self.tower, example_input=blank, input=[shape])
        self._compiled: dict[int, Any] = {}

    def settings(self) -> list[Setting]:
        return [*super().settings(), (self.cores, 2)]

    def encoder(self, lanes: int, batch: int) -> Callable[[torch.Tensor], Any]:
        if lanes not in self._compiled:
            options = {"NUM_STREAMS": lanes, "INFERENCE_NUM_THREADS": self.cores}
            options |= {"INFERENCE_PRECISION_HINT": self._precision}  # type: ignore[dict-item]
            self._compiled[lanes] = self._core.compile_model(self._graph, "CPU", options)
        own = threading.local()

        def encode(pixels: torch.Tensor) -> Any:
            if not hasattr(own, "request"):
                own.request = self._compiled[lanes].create_infer_request()
            return own.request.infer([pixels.contiguous().numpy()], share_inputs=True)[0]

        return encode


class Pixeltable(Rival):
    """A view of evenly spaced frames, which are not the spans' middles, and a batched function."""

    package = "pixeltable"

    def __init__(self, model: str, cores: int) -> None:
        self._pxt, self._model = import_module("pixeltable"), model
        # It would serve the whole file system on loopback, for notebooks to show.
        self._pxt.env.Env._start_web_server = lambda env: setattr(env, "_http_address", "")
        self._encode = import_module("pixeltable_udf").encode
        torch.set_num_threads(cores)

    def settings(self) -> list[Setting]:
        return [(1, 16)]

    def embed(self, paths: list[str], frames: list[int], setting: Setting) -> Any:
        pxt, iterate = self._pxt, import_module("pixeltable.functions.video").frame_iterator
        schema = {"number": pxt.Int, "video": pxt.Video}
        table = pxt.create_table("clips", schema, if_exists="replace_force")
        view = pxt.create_view("frames", table, iterator=iterate(table.video, num_frames=frames[0]))
        view.add_computed_column(vector=self._encode(view.frame, name=self._model))
        table.insert({"number": n, "video": os.path.abspath(p)} for n, p in enumerate(paths))
        rows = view.select(view.number, view.vector).collect()
        numbers, vectors = np.array(rows["number"]), np.stack(rows["vector"])
        return [vectors[numbers == number].mean(0).tolist() for number in range(len(paths))]

    def close(self) -> None:
        """Pixeltable leaves its PostgreSQL running."""
        record = Path(os.environ["PIXELTABLE_HOME"], "pgdata", "postmaster.pid")
        if record.exists():
            os.kill(int(record.read_text().split()[0]), signal.SIGINT)
            for _ in range(100):
                time.sleep(0.1 * record.exists())


def _blank(config: Any, batch: int) -> torch.Tensor:
    return torch.zeros(batch, 3, *[config.vision_config.image_size] * 2)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library that prints must not write into the replies
    sys.path += [str(folder) for folder in Path(__file__).parents[:2]]
    kinds = Torchcodec, Decord, Transformers, OpenClip, Compiled, OpenVino, Pixeltable
    rival = Rival()
    try:
        for line in sys.stdin:
            (verb, *arguments), start = json.loads(line), time.process_time()
            reply: dict[str, Any] = {"result": None}
            try:
                if kind := next((kind for kind in kinds if kind.__name__ == verb), None):
                    rival = kind(*arguments)
                else:
                    reply["result"] = getattr(rival, verb)(*arguments)
            except Exception as error:  # noqa: BLE001 (a rival that fails is left out, with the cause)
                reply["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            print(
                json.dumps(reply | {"cpu": time.process_time() - start}), file=replies, flush=True
            )
    finally:
        rival.close()


if __name__ == "__main__":
    main()
