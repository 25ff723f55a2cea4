"""Tiny random checkpoints in the authors' key layouts, against plain torch and timm modules."""

import argparse
from collections import OrderedDict

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision import transforms

from reelvec import Engine, ModelError
from reelvec.models.probes import picture
from support.reference import SAME, cosines

TEXTS = ["a dog catches a frisbee", "two men"]
OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(128), nn.LayerNorm(128)
        self.attn = nn.MultiheadAttention(128, 2, batch_first=True)
        layers = {"c_fc": nn.Linear(128, 512), "gelu": activation(), "c_proj": nn.Linear(512, 128)}
        self.mlp = nn.Sequential(OrderedDict(layers))

    def forward(self, x):
        normed, mask = self.ln_1(x), nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        x = x + self.attn(normed, normed, normed, attn_mask=mask)[0]
        return x + self.mlp(self.ln_2(x))


class Slip(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        sizes = {"embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}
        self.visual = VisionTransformer(32, 16, qk_norm=qk_norm, **sizes)
        self.transformer = nn.ModuleDict({"resblocks": nn.Sequential(Block(QuickGelu))})
        self.token_embedding, self.ln_final = nn.Embedding(49408, 128), nn.LayerNorm(128)
        self.positional_embedding = nn.Parameter(torch.randn(77, 128))
        self.image_projection = nn.Parameter(torch.randn(128, 16))
        self.text_projection = nn.Parameter(torch.randn(128, 16))
        self.logit_scale, self.image_mlp = nn.Parameter(torch.ones([])), nn.Linear(2, 2)

    def encode_image(self, pixels):
        return self.visual(pixels) @ self.image_projection

    def encode_text(self, ids):
        states = self.transformer.resblocks(self.token_embedding(ids) + self.positional_embedding)
        return self.ln_final(states)[range(len(ids)), ids.argmax(1)] @ self.text_projection


def openai_layout(quick_gelu, patch=16):
    vision = {"image_size": 2 * patch, "patch_size": patch, "width": 128, "layers": 2}
    return open_clip.CLIP(16, vision, {"width": 128, "heads": 2, "layers": 1}, quick_gelu)


@pytest.mark.parametrize(
    ("family", "build"),
    [
        ("alip", lambda: openai_layout(False)),
        ("laclip", lambda: openai_layout(False)),
        ("laclip", lambda: openai_layout(True, patch=14)),
        ("laclip", lambda: Slip(qk_norm=True)),
        ("slip", lambda: Slip(qk_norm=False)),
    ],
)
def test_a_file_gives_its_authors_vectors(family, build, tmp_path):
    torch.manual_seed(0)
    network = build().eval().requires_grad_(False)
    for name, weight in network.named_parameters():  # so that a wrong activation shows
        weight *= 4 if "mlp" in name else 1
    state = {f"module.{key}": value for key, value in network.state_dict().items()}
    saved = state if family == "alip" else {"state_dict": state, "args": argparse.Namespace(lr=1)}
    torch.save(saved, tmp_path / "model.pt")
    picture(0).save(tmp_path / "a.png")

    is_slip = isinstance(network, Slip)
    size, resample = (
        (32, Image.BILINEAR) if is_slip else (network.visual.image_size[0], Image.BICUBIC)
    )
    steps = [transforms.Resize(size, resample), transforms.CenterCrop(size), transforms.ToTensor()]
    pixels = transforms.Compose([*steps, transforms.Normalize(*(IMAGENET if is_slip else OPENAI))])
    with Engine(model=f"{family}:{tmp_path / 'model.pt'}", runtime="torch") as engine:
        got = np.concatenate([engine.embed(tmp_path / "a.png").vectors, engine.embed_texts(TEXTS)])
    image = network.encode_image(pixels(picture(0))[None])
    assert (
        cosines(got, torch.cat([image, network.encode_text(open_clip.tokenize(TEXTS))])).min()
        > SAME
    )


def test_what_is_not_there_or_not_that_model_is_named(tmp_path):
    torch.save(openai_layout(False).state_dict(), tmp_path / "a.pt")
    for name, message in [
        ("ALIP", "get ALIP_YFCC15M_B32.pt from github.com/deepglint/ALIP"),
        (f"slip:{tmp_path}/b.pt", "there is no file"),
        (f"slip:{tmp_path}/a.pt", "not a ViT checkpoint of slip"),
    ]:
        with pytest.raises(ModelError, match=message):
            Engine(model=name).embed_texts("a dog")
