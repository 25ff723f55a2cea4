"""A Pillow image of any mode to the 8-bit RGB that models take."""

import numpy as np
from PIL import Image


def over_white(image: Image.Image) -> Image.Image:
    """Return an RGB picture of an 8-bit image, with white where the image is transparent."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def eight_bits(image: Image.Image, levels: tuple[int, int] | None = None) -> Image.Image:
    """Scale deep grey, which `convert` would clip at 255. `levels` are those of black and white."""
    if not image.mode.startswith("I") and image.mode != "F":
        return image
    values = np.asarray(image, np.float32)
    if levels:
        black, white = levels
    elif image.mode == "F":
        black, white = 0, 1 if values.max() <= 1 else 255
    else:
        black, white = 0, 65535
    scaled = (values - black) * (255 / (white - black))
    grey = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
