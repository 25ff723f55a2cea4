"""Put faster modules in place of an image tower's own, on a GPU."""

import torch
from torch.nn.functional import linear

from reelvec.models.towers import ImageTower
from reelvec.runtimes.gpus import is_out_of_memory
from reelvec_export.parity import HALF_TOLERANCE, ParityError, check_parity

_COLOURS = 3


class PatchProjection(torch.nn.Module):
    """A convolution over patches that do not overlap, as one product: cuDNN takes 7x as long."""

    def __init__(self, convolution: torch.nn.Conv2d) -> None:
        super().__init__()
        self._patch = convolution.kernel_size
        self.weight = convolution.weight.permute(0, 2, 3, 1).flatten(1)  # colours last, as pixels
        self.bias = convolution.bias

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Take [N, 3, H, W] and return [N, width, rows, columns]."""
        height, width = self._patch
        patches = pixels.unfold(2, height, height).unfold(3, width, width)
        patches = patches.permute(0, 2, 3, 4, 5, 1).flatten(3)  # [N, rows, columns, values]
        return linear(patches, self.weight, self.bias).permute(0, 3, 1, 2)


def fuse_tower(tower: ImageTower, probe: torch.Tensor) -> None:
    """Rewrite a tower in place. It keeps its own blocks unless ours agree with them on `probe`."""
    for name, module in list(tower.network.named_modules()):
        if isinstance(module, torch.nn.Conv2d) and _cuts_patches(module):
            tower.network.set_submodule(name, PatchProjection(module))
    try:
        from reelvec.runtimes._torch_blocks import BLOCK_LISTS, FusedBlocks
    except ImportError:  # a build of torch that comes without CUDA's bindings
        return

    modules = dict(tower.network.named_modules())
    for name in modules.keys() & BLOCK_LISTS:
        want = tower(probe).cpu().numpy()
        try:
            fused = FusedBlocks(modules[name].children())
            tower.network.set_submodule(name, torch.nn.Sequential(fused))
            check_parity(tower(probe).cpu().numpy(), want, HALF_TOLERANCE)
        except (AttributeError, TypeError, ValueError, RuntimeError, ParityError) as error:
            tower.network.set_submodule(name, modules[name])
            if is_out_of_memory(error):
                raise


def _cuts_patches(convolution: torch.nn.Conv2d) -> bool:
    return (
        convolution.in_channels == _COLOURS
        and convolution.stride == convolution.kernel_size
        and convolution.padding in ("valid", (0, 0))
        and convolution.dilation == (1, 1)
        and convolution.groups == 1
    )
