"""Tiny random checkpoints in the authors' key layouts, against plain torch and timm modules."""

import argparse
from collections import OrderedDict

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
OPENAI_LEVELS = transforms.Normalize(
    mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)
IMAGENET_LEVELS = transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class TextBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(128)
        self.ln_2 = nn.LayerNorm(128)
        self.attn = nn.MultiheadAttention(128, 2, batch_first=True)
        layers = {"c_fc": nn.Linear(128, 512), "gelu": QuickGelu(), "c_proj": nn.Linear(512, 128)}
        self.mlp = nn.Sequential(OrderedDict(layers))

    def forward(self, states):
        normed = self.ln_1(states)
        mask = nn.Transformer.generate_square_subsequent_mask(states.shape[1])
        attended, _ = self.attn(normed, normed, normed, attn_mask=mask)
        states = states + attended
        return states + self.mlp(self.ln_2(states))


class Slip(nn.Module):
    """A model whose weights are named as in SLIP's checkpoints."""

    def __init__(self, qk_norm):
        super().__init__()
        sizes = {"embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}
        self.visual = VisionTransformer(32, 16, qk_norm=qk_norm, **sizes)
        self.transformer = nn.ModuleDict({"resblocks": nn.Sequential(TextBlock())})
        self.token_embedding = nn.Embedding(49408, 128)
        self.ln_final = nn.LayerNorm(128)
        self.positional_embedding = nn.Parameter(torch.randn(77, 128))
        self.image_projection = nn.Parameter(torch.randn(128, 16))
        self.text_projection = nn.Parameter(torch.randn(128, 16))
        self.logit_scale = nn.Parameter(torch.ones([]))
        self.image_mlp = nn.Linear(2, 2)

    def encode_image(self, pixels):
        return self.visual(pixels) @ self.image_projection

    def encode_text(self, ids):
        states = self.transformer.resblocks(self.token_embedding(ids) + self.positional_embedding)
        end_states = self.ln_final(states)[range(len(ids)), ids.argmax(1)]
        return end_states @ self.text_projection


def openai_layout(quick_gelu, patch=16):
    vision = {"image_size": 2 * patch, "patch_size": patch, "width": 128, "layers": 2}
    return open_clip.CLIP(16, vision, {"width": 128, "heads": 2, "layers": 1}, quick_gelu)


def save_as_its_authors_do(network, family, file):
    weights = {f"module.{name}": weight for name, weight in network.state_dict().items()}
    if family == "alip":
        torch.save(weights, file)
    else:
        torch.save({"state_dict": weights, "args": argparse.Namespace(lr=1)}, file)


def authors_preprocess(network):
    if isinstance(network, Slip):
        resize = transforms.Resize(32, Image.BILINEAR)
        normalise = IMAGENET_LEVELS
    else:
        resize = transforms.Resize(network.visual.image_size[0], Image.BICUBIC)
        normalise = OPENAI_LEVELS
    crop = transforms.CenterCrop(resize.size)
    return transforms.Compose([resize, crop, transforms.ToTensor(), normalise])


@pytest.mark.parametrize(
    ("family", "build"),
    [
        ("alip", lambda: openai_layout(quick_gelu=False)),
        ("laclip", lambda: openai_layout(quick_gelu=False)),
        ("laclip", lambda: openai_layout(quick_gelu=True, patch=14)),
        ("laclip", lambda: Slip(qk_norm=True)),
        ("slip", lambda: Slip(qk_norm=False)),
    ],
)
def test_a_file_gives_its_authors_vectors(family, build, tmp_path):
    torch.manual_seed(0)
    network = build().eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        if "mlp" in name:
            weight *= 4  # so that a wrong activation shows
    save_as_its_authors_do(network, family, tmp_path / "model.pt")
    picture(0).save(tmp_path / "a.png")

    with Engine(model=f"{family}:{tmp_path / 'model.pt'}", runtime="torch") as engine:
        image_vectors = engine.embed(tmp_path / "a.png").vectors
        text_vectors = engine.embed_texts(TEXTS)
    pixels = authors_preprocess(network)(picture(0))
    assert cosines(image_vectors, network.encode_image(pixels[None])).min() > SAME
    assert cosines(text_vectors, network.encode_text(open_clip.tokenize(TEXTS))).min() > SAME


def test_what_is_not_there_or_not_that_model_is_named(tmp_path):
    torch.save(openai_layout(quick_gelu=False).state_dict(), tmp_path / "a.pt")
    for name, message in [
        ("ALIP", "get ALIP_YFCC15M_B32.pt from github.com/deepglint/ALIP"),
        (f"slip:{tmp_path}/b.pt", "there is no file"),
        (f"slip:{tmp_path}/a.pt", "not a ViT checkpoint of slip"),
    ]:
        with pytest.raises(ModelError, match=message):
            Engine(model=name).embed_texts("a dog")
