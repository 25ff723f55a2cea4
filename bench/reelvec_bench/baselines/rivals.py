"""Other decoders, runtimes and tools, each run as a careful user would. Nothing here uses reelvec.

Run as a script, this holds one rival. Each line on stdin is a JSON list: a name, then arguments.
The first names the rival's class, and the later ones its methods. Each gets a line of JSON on
stdout, with the `result` or an `error`, and the `cpu` seconds that the call took.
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
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

Layout = tuple[int, int]  # how many batches are encoded at once, and the size of a batch
Tower = Callable[[torch.Tensor], Any]

_CALIBRATION_FRAMES = 4  # of each clip
_OPEN_CLIP_NAMES = {  # by transformers' model type and patch size
    ("siglip", 16): "ViT-B-16-SigLIP",
    ("clip", 16): "ViT-B-16",
    ("clip", 32): "ViT-B-32",
}


class Rival:
    """A library to race. A decoder adds `read`, and an embedder `layouts` and `embed`."""

    package: str

    def version(self) -> str:
        return version(self.package)

    def close(self) -> None:
        pass


class _DecoderRival(Rival):
    """A library that reads sampled frames, with one thread."""

    def read(self, paths: list[str], count: int, save_to: str | None = None) -> None:
        """Read `count` frames of each file. The last file's can be saved, to be checked."""
        for path in paths:
            pixels = self._frames(path, count)
        if save_to:
            np.save(save_to, pixels)

    def _frames(self, path: str, count: int) -> Any:
        """Return the middle frames of `count` equal spans, as uint8 [N, H, W, 3]."""
        raise NotImplementedError


class TorchcodecRival(_DecoderRival):
    """torchcodec, in one of its seek modes."""

    package = "torchcodec"

    def __init__(self, seek_mode: str) -> None:
        torch.set_num_threads(1)
        self._seek_mode = seek_mode
        self._read_frames = import_module("plain").read_frames

    def _frames(self, path: str, count: int) -> Any:
        return self._read_frames(path, count, self._seek_mode).permute(0, 2, 3, 1).numpy()


class DecordRival(_DecoderRival):
    """decord, which finds frames by their number."""

    package = "decord"

    def __init__(self) -> None:
        self._decord = import_module("decord")

    def _frames(self, path: str, count: int) -> Any:
        reader = self._decord.VideoReader(path, num_threads=1)
        numbers = [len(reader) * (2 * span + 1) // (2 * count) for span in range(count)]
        return reader.get_batch(numbers).asnumpy()


class _Features(torch.nn.Module):
    """One tower of a transformers model, as a module from pixels or token ids to vectors."""

    def __init__(self, network: Any, tower: str) -> None:
        super().__init__()
        self.network = network
        self.tower = tower

    def forward(self, inputs: torch.Tensor) -> Any:
        if self.tower == "text":
            return self.network.get_text_features(input_ids=inputs).pooler_output
        return self.network.get_image_features(pixel_values=inputs).pooler_output


class TransformersRival(Rival):
    """A script on transformers, in which torchcodec or torchvision decodes beside the encoder.

    It holds one tower, "image" or "text". The model's own processor resizes or tokenizes.
    Subclasses change only what runs the tower.
    """

    package = "transformers"

    def __init__(self, model: str, cores: int, tower: str) -> None:
        import transformers

        self._cores = cores
        self._read_frames = import_module("plain").read_frames
        self._processor = transformers.AutoImageProcessor.from_pretrained(model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
        self._config = network.config
        self._takes_texts = tower == "text"
        self._tower = _Features(network, tower).requires_grad_(False).eval()

    def layouts(self) -> list[Layout]:
        """Return the ways to use the cores that are worth trying. The race takes the fastest."""
        return [(1, 16), (self._cores, 4), (self._cores, 8)]

    def embed(self, paths: list[str], frame_counts: list[int], layout: Layout) -> Any:
        """Return each file's mean frame vector, as lists."""
        if paths[0].endswith(".jpg"):
            return self._embed_in_batches(self._load_photos, paths, layout)
        files_at_once, batch_size = layout
        torch.set_num_threads(self._cores // files_at_once)
        tower = self._tower_for(files_at_once, batch_size)

        @torch.no_grad()
        def encode(pixels: torch.Tensor) -> Any:
            vectors = np.concatenate([tower(batch) for batch in pixels.split(batch_size)])
            return vectors.mean(axis=0).tolist()

        def load_and_encode(path: str, count: int) -> Any:
            return encode(self._load(path, count))

        with ThreadPoolExecutor(self._cores) as pool:
            if files_at_once == 1:
                return [encode(pixels) for pixels in pool.map(self._load, paths, frame_counts)]
            return list(pool.map(load_and_encode, paths, frame_counts))

    def embed_texts(self, texts: list[str], layout: Layout) -> Any:
        """Return each text's vector, as lists."""
        return self._embed_in_batches(self._tokenize, texts, layout)

    def _embed_in_batches(
        self, load: Callable[[list[str]], Any], items: list[str], layout: Layout
    ) -> Any:
        batches_at_once, batch_size = layout
        torch.set_num_threads(self._cores // batches_at_once)
        tower = self._tower_for(batches_at_once, batch_size)

        @torch.no_grad()
        def encode(start: int) -> Any:
            return np.asarray(tower(load(items[start : start + batch_size])))

        with ThreadPoolExecutor(batches_at_once) as pool:
            return np.concatenate(list(pool.map(encode, range(0, len(items), batch_size)))).tolist()

    def _load(self, path: str, count: int) -> Any:
        pixels = self._read_frames(path, count, "approximate")
        return self._processor(pixels, return_tensors="pt").pixel_values

    def _load_photos(self, paths: list[str]) -> Any:
        photos = [import_module("torchvision.io").decode_image(path, "RGB") for path in paths]
        return self._processor(photos, return_tensors="pt").pixel_values

    def _tokenize(self, texts: list[str]) -> Any:
        return self._tokenizer(
            [text.lower() for text in texts],  # as CLIP and SigLIP were trained
            padding="max_length",
            max_length=self._config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        ).input_ids

    def _tower_for(self, at_once: int, batch_size: int) -> Tower:
        return self._tower

    def _blank_batch(self, size: int) -> Any:
        if self._takes_texts:
            return self._tokenize(["a"] * size)
        side = self._config.vision_config.image_size
        return torch.zeros(size, 3, side, side)


class OpenClipRival(TransformersRival):
    """open_clip's tower of the same architecture. Its weights are random: it gives no vectors."""

    package = "open-clip-torch"

    def __init__(self, model: str, cores: int) -> None:
        import open_clip

        super().__init__(model, cores, "image")
        vision = self._config.vision_config
        name = _OPEN_CLIP_NAMES.get((self._config.model_type, vision.patch_size))
        if not name or vision.hidden_size != 768 or vision.image_size != 224:
            raise ValueError("it is raced on ViT-B at 224 pixels only")
        self._tower = open_clip.create_model(name).visual.requires_grad_(False).eval()

    def embed(self, paths: list[str], frame_counts: list[int], layout: Layout) -> None:
        super().embed(paths, frame_counts, layout)


class CompiledRival(TransformersRival):
    """The tower under torch.compile, with frozen weights and autotuning."""

    package = "torch"

    def __init__(self, model: str, cores: int, tower: str) -> None:
        super().__init__(model, cores, tower)
        config: Any = import_module("torch._inductor.config")
        config.freezing = True  # as an option of `compile` it comes too late for the tracer
        self._compiled = torch.compile(self._tower, dynamic=False, mode="max-autotune")
        self._compiled_sizes: set[int] = set()

    def layouts(self) -> list[Layout]:
        """Return only one, since each takes minutes to compile."""
        return [(self._cores, 4)]

    def _tower_for(self, at_once: int, batch_size: int) -> Tower:
        if batch_size not in self._compiled_sizes:
            with torch.no_grad():  # here, since compiling is not safe in several threads
                self._compiled(self._blank_batch(batch_size))
            self._compiled_sizes.add(batch_size)
        return self._compiled


class OnnxRival(TransformersRival):
    """The tower exported to ONNX Runtime, in "fp32" or with its dynamic "int8"."""

    package = "onnxruntime"

    def __init__(self, model: str, cores: int, tower: str, precision: str) -> None:
        self._onnxruntime = import_module("onnxruntime")
        self._onnxruntime.disable_telemetry_events()
        super().__init__(model, cores, tower)
        self._folder = TemporaryDirectory()
        self._path = Path(self._folder.name, "tower.onnx")
        torch.onnx.export(
            self._tower,
            (self._blank_batch(2),),
            self._path,
            input_names=["input"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
        )
        if precision == "int8":
            self._quantise()
        self._sessions_by_threads: dict[int, Any] = {}

    def layouts(self) -> list[Layout]:
        return [*super().layouts(), (self._cores, 2)]

    def close(self) -> None:
        self._folder.cleanup()

    def _quantise(self) -> None:
        graph = import_module("onnx").load(self._path)
        del graph.graph.value_info[:]  # the quantiser transposes weights, and trips over these
        self._path = self._path.with_stem("int8")
        quantise = import_module("onnxruntime.quantization").quantize_dynamic
        quantise(graph, self._path, ["MatMul"], per_channel=True, use_external_data_format=True)

    def _tower_for(self, at_once: int, batch_size: int) -> Tower:
        threads = self._cores // at_once
        if threads not in self._sessions_by_threads:
            options = self._onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = self._onnxruntime.InferenceSession(self._path, options)
            self._sessions_by_threads[threads] = session
        session = self._sessions_by_threads[threads]
        return lambda inputs: session.run(None, {"input": inputs.contiguous().numpy()})[0]


class OpenVinoRival(TransformersRival):
    """The tower converted to OpenVINO, with a stream for each batch that is encoded at once.

    Its precision is "f32", or "default", which is bf16 on a CPU that has it.
    """

    package = "openvino"

    def __init__(self, model: str, cores: int, tower: str, precision: str) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        super().__init__(model, cores, tower)
        self._core = openvino.Core()
        self._options = {} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}
        example = self._blank_batch(2)
        shape = [-1, *example.shape[1:]]
        self._graph = openvino.convert_model(self._tower, example_input=example, input=[shape])
        self._compiled_by_streams: dict[int, Any] = {}

    def layouts(self) -> list[Layout]:
        return [*super().layouts(), (self._cores, 2)]

    def _tower_for(self, at_once: int, batch_size: int) -> Tower:
        compiled = self._compile(streams=at_once)
        thread = threading.local()

        def encode(inputs: torch.Tensor) -> Any:
            if not hasattr(thread, "request"):
                thread.request = compiled.create_infer_request()
            return thread.request.infer([inputs.contiguous().numpy()], share_inputs=True)[0]

        return encode

    def _compile(self, streams: int) -> Any:
        if streams not in self._compiled_by_streams:
            options = self._options | {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": self._cores}
            compiled = self._core.compile_model(self._graph, "CPU", options)
            self._compiled_by_streams[streams] = compiled
        return self._compiled_by_streams[streams]


class NncfRival(OpenVinoRival):
    """OpenVINO with NNCF's int8 for transformers, calibrated on the very clips of the race."""

    package = "nncf"

    def __init__(self, model: str, cores: int, clips: list[str]) -> None:
        version(self.package)  # raises at once if it is missing
        super().__init__(model, cores, "image", "default")
        nncf = import_module("nncf")  # now that OpenVINO's telemetry is out of its reach
        batches = [self._load(clip, _CALIBRATION_FRAMES) for clip in clips]
        frames = [frame[None].numpy() for batch in batches for frame in batch]
        self._graph = nncf.quantize(
            self._graph, nncf.Dataset(frames), model_type=nncf.ModelType.TRANSFORMER
        )


class PixeltableRival(Rival):
    """Pixeltable, with a view of each clip's frames and a batched function that encodes them.

    Its frames are evenly spaced, but are not the middles of equal spans.
    """

    package = "pixeltable"

    def __init__(self, model: str, cores: int) -> None:
        self._pxt = import_module("pixeltable")
        self._model = model
        # It would serve the whole file system on loopback, for notebooks to show.
        self._pxt.env.Env._start_web_server = lambda env: setattr(env, "_http_address", "")
        self._encode = import_module("pixeltable_udf").encode
        torch.set_num_threads(cores)

    def layouts(self) -> list[Layout]:
        return [(1, 16)]

    def embed(self, paths: list[str], frame_counts: list[int], layout: Layout) -> Any:
        pxt = self._pxt
        frame_iterator = import_module("pixeltable.functions.video").frame_iterator
        schema = {"number": pxt.Int, "video": pxt.Video}
        table = pxt.create_table("clips", schema, if_exists="replace_force")
        frames = frame_iterator(table.video, num_frames=frame_counts[0])
        view = pxt.create_view("frames", table, iterator=frames)
        view.add_computed_column(vector=self._encode(view.frame, name=self._model))
        table.insert(
            {"number": number, "video": os.path.abspath(path)} for number, path in enumerate(paths)
        )
        rows = view.select(view.number, view.vector).collect()
        numbers = np.array(rows["number"])
        vectors = np.stack(rows["vector"])
        return [vectors[numbers == number].mean(axis=0).tolist() for number in range(len(paths))]

    def close(self) -> None:
        """Stop the PostgreSQL that Pixeltable leaves running, and wait up to 10 s for it to end."""
        pid_file = Path(os.environ["PIXELTABLE_HOME"], "pgdata", "postmaster.pid")
        if pid_file.exists():
            os.kill(int(pid_file.read_text().split()[0]), signal.SIGINT)
            deadline = time.monotonic() + 10
            while pid_file.exists() and time.monotonic() < deadline:
                time.sleep(0.1)


_RIVALS: dict[str, Callable[..., Rival]] = {
    rival.__name__: rival
    for rival in (
        TorchcodecRival,
        DecordRival,
        TransformersRival,
        OpenClipRival,
        CompiledRival,
        OnnxRival,
        OpenVinoRival,
        NncfRival,
        PixeltableRival,
    )
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library that prints must not write into the replies
    sys.path.append(str(Path(__file__).parent))  # for plain.py and pixeltable_udf.py
    rival = Rival()
    try:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            start = time.process_time()
            reply: dict[str, Any] = {"result": None}
            try:
                if name in _RIVALS:
                    rival = _RIVALS[name](*arguments)
                else:
                    reply["result"] = getattr(rival, name)(*arguments)
            except Exception as error:  # noqa: BLE001 (a rival that fails is left out, with the cause)
                reply["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            reply["cpu"] = time.process_time() - start
            print(json.dumps(reply), file=replies, flush=True)
    finally:
        rival.close()


if __name__ == "__main__":
    main()
