"""Reference vectors from each library's own fp32 code, and the lowest cosines allowed to them."""

import numpy as np
import torch
import transformers
from PIL import Image

EXACT = 0.999  # the promise to users
SAME = 0.99999  # what two fp32 paths reach on the same pixels
RESIZED = 0.9998  # and when Pillow and torchvision each round a resize their own way


def cosines(got, want):
    """Return the cosine of each row of `got` to the same row of `want`."""
    got = np.asarray(got, np.float64)
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    return (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)


class TransformersReference:
    """A model's token ids and raw vectors, by transformers alone."""

    def __init__(self, name):
        self.model = transformers.AutoModel.from_pretrained(name).eval()
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def ids(self, texts):
        length = self.model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        if isinstance(self.tokenizer, transformers.GemmaTokenizer):  # as SigLIP2 was trained
            texts = [text.lower() for text in texts]
        return self.tokenizer(texts, return_tensors="pt", **options).input_ids

    @torch.inference_mode()
    def texts(self, texts):
        inputs = {"input_ids": self.ids(texts)}
        if self.model.config.model_type == "clip":  # as its model card does: masked, short padding
            options = {"padding": True, "truncation": True, "max_length": 77}
            inputs = self.tokenizer(texts, return_tensors="pt", **options)
        return self.model.get_text_features(**inputs).pooler_output.numpy()

    @torch.inference_mode()
    def video(self, frames):
        inputs = self.processor([Image.fromarray(frame) for frame in frames], return_tensors="pt")
        return self.model.get_image_features(**inputs).pooler_output.mean(0).numpy()


class OpenClipReference:
    """A model's token ids and raw vectors, by open_clip alone."""

    def __init__(self, name, tag=None):
        import open_clip

        self.model, _, self.transform = open_clip.create_model_and_transforms(name, tag)
        self.model.eval()
        self.ids = open_clip.get_tokenizer(name)

    @torch.inference_mode()
    def texts(self, texts):
        return self.model.encode_text(self.ids(texts)).numpy()

    @torch.inference_mode()
    def video(self, frames):
        batch = torch.stack([self.transform(Image.fromarray(frame)) for frame in frames])
        return self.model.encode_image(batch).mean(0).numpy()


def tokenized_otherwise(tokenize, reference, texts):
    """Return the texts whose token ids are not the reference's."""
    differs = (tokenize(texts) != reference.ids(texts).numpy()).any(axis=1)
    return [texts[row] for row in np.flatnonzero(differs)]
