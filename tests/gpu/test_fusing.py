"""The rewritten image tower against each library's own, with no weight left at 0 or 1."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers

from reelvec.models.fusing import fuse_quick_gelu
from reelvec.models.towers import ImageTower
from reelvec.runtimes._torch_fusing import PatchProjection, fuse_tower
from reelvec_bench.tiny import TINY_VISION, TOWER
from support.reference import cosines


def from_transformers(family):
    config = getattr(transformers, f"{family}Config")(text_config=TOWER, vision_config=TINY_VISION)
    network = transformers.AutoModel.from_config(config)
    return network, lambda model, x: model.get_image_features(pixel_values=x).pooler_output


def from_open_clip(**vision):
    open_clip = pytest.importorskip("open_clip", reason="absent: open-clip-torch")
    if "timm_model_name" not in vision:
        vision |= {"layers": 2, "width": 32, "head_width": 16, "patch_size": 8}
    text = {"vocab_size": 9, "width": 16, "heads": 2, "layers": 1}
    network = open_clip.CLIP(16, vision | {"image_size": 32}, text)
    return network, lambda model, x: model.encode_image(x, normalize=False)


def from_timm():
    trunk = {"img_size": 32, "embed_dim": 32, "depth": 2, "num_heads": 2}
    return from_open_clip(
        timm_model_name="vit_base_patch16_siglip_224", timm_pool="map", timm_model_kwargs=trunk
    )


FAMILIES = {
    "clip": lambda: from_transformers("CLIP"),
    "siglip": lambda: from_transformers("Siglip"),
    "open_clip": from_open_clip,
    "timm": from_timm,
}


@torch.no_grad()
def compare(build, gpu):
    """Return the rewritten tower in fp16, and its lowest cosine to the original in fp32."""
    torch.manual_seed(0)
    network, encode = build()
    for parameter in network.eval().parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    levels = SimpleNamespace(mean=(0.5,) * 3, std=(0.5,) * 3)
    plain = ImageTower(SimpleNamespace(network=network, encode_image=encode, preprocess=levels))
    pixels = torch.randint(256, (5, 32, 32, 3), dtype=torch.uint8)

    tower = deepcopy(plain)
    fuse_quick_gelu(tower.network)
    tower.dtype = torch.float16
    tower.network.half()
    fuse_tower(tower.to(gpu.device), pixels[:1].to(gpu.device))
    return tower, cosines(tower(pixels.to(gpu.device)).cpu(), plain(pixels)).min()


def kinds_of_module(tower):
    return {type(module).__name__ for module in tower.modules()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_keeps_its_vectors(gpu, family):
    tower, cosine = compare(FAMILIES[family], gpu)
    assert {"FusedBlocks", "PatchProjection"} <= kinds_of_module(tower)
    assert cosine > 0.99999


def test_blocks_of_another_form_are_kept(gpu):
    tower, cosine = compare(lambda: from_open_clip(ls_init_value=0.1), gpu)
    assert "FusedBlocks" not in kinds_of_module(tower)
    assert cosine > 0.99999


def test_the_librarys_blocks_are_kept_where_the_kernel_cannot_run(gpu, monkeypatch):
    from reelvec_kernels.compiler import KernelError

    def refuse(*_):
        raise KernelError("CUDA reports CUDA_ERROR_NO_BINARY_FOR_GPU")

    monkeypatch.setattr("reelvec.runtimes._torch_blocks.shifted_layer_norm", refuse)
    tower, cosine = compare(FAMILIES["siglip"], gpu)
    assert "FusedBlocks" not in kinds_of_module(tower)
    assert cosine > 0.99999


@torch.no_grad()
def test_patches_leave_out_the_margin_as_the_convolution_does():
    convolution = torch.nn.Conv2d(3, 5, (4, 7), (4, 7))
    pixels = torch.randn(2, 3, 19, 30)
    torch.testing.assert_close(PatchProjection(convolution)(pixels), convolution(pixels))
