"""The plain script: what a careful user writes with transformers, torchcodec and a DataLoader.

It uses nothing of reelvec. From a shell: python plain.py MODEL VECTORS.npz TEXT
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray


def read_frames(path: str, count: int, seek_mode: str = "exact") -> torch.Tensor:
    """Cut a video into `count` equal spans, and return their middle frames: uint8 [N, 3, H, W]."""
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
    begin = decoder.metadata.begin_stream_seconds
    end = decoder.metadata.end_stream_seconds
    seconds = [begin + (end - begin) * (span + 0.5) / count + 1e-6 for span in range(count)]
    pixels: torch.Tensor = decoder.get_frames_played_at(seconds).data
    return pixels


class _TorchcodecClips(torch.utils.data.Dataset[torch.Tensor]):
    """A dataset whose items are each clip's sampled frames, ready for the model."""

    def __init__(self, paths: Sequence[str], frames: int, processor: Any) -> None:
        self.paths = paths
        self.frames = frames
        self.processor = processor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        pixels = read_frames(self.paths[index], self.frames)
        batch: torch.Tensor = self.processor(pixels, return_tensors="pt").pixel_values
        return batch


class PlainEmbedder:
    """A transformers model in fp32, behind a DataLoader."""

    def __init__(self, name: str) -> None:
        self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)

    @torch.inference_mode()
    def embed(self, paths: Sequence[str], frames: int, workers: int) -> NDArray[np.float32]:
        """Return each clip's unit vector, [N, D]. `workers` is the DataLoader's process count."""
        clips = _TorchcodecClips(paths, frames, self.processor)
        loader = torch.utils.data.DataLoader(clips, batch_size=None, num_workers=workers)
        means = []
        for pixels in loader:
            frame_vectors = self.model.get_image_features(pixel_values=pixels).pooler_output
            means.append(frame_vectors.mean(dim=0))
        return torch.nn.functional.normalize(torch.stack(means), dim=1).numpy()


@torch.inference_mode()
def search(name: str, vectors_file: str, text: str) -> None:
    """Print the ten paths in an npz file whose vectors best match a text, by the model `name`.

    Weights are mapped, so the unused image tower costs nothing.
    """
    model = transformers.AutoModel.from_pretrained(name, local_files_only=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    length = model.config.text_config.max_position_embeddings
    text = text.lower()  # as CLIP and SigLIP were trained
    ids = tokenizer([text], padding="max_length", max_length=length, return_tensors="pt").input_ids
    query = model.get_text_features(input_ids=ids).pooler_output[0].float().numpy()
    library = np.load(vectors_file)
    best_rows = np.argsort(-library["vectors"] @ query)[:10]
    print(*library["paths"][best_rows], sep="\n")


if __name__ == "__main__":
    search(*sys.argv[1:])
