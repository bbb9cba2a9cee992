"""Images for calibration and scoring."""

import skimage.data
import torch
import transformers
from PIL import Image

PHOTOS = ("astronaut", "cat", "coffee", "rocket", "camera", "coins", "brick", "grass", "clock", "immunohistochemistry")


def crops(name, half, count):
    """Seeded squares from the left or the right half of each of scikit-image's photographs."""
    generator, images = torch.Generator().manual_seed(half), []
    for number in range(count):
        photo = Image.fromarray(getattr(skimage.data, PHOTOS[number % len(PHOTOS)])()).convert("RGB")
        size, left, top = torch.rand(3, generator=generator).tolist()
        side = (0.5 + size / 2) * min(photo.width / 2, photo.height)
        left, top = half * photo.width / 2 + left * (photo.width / 2 - side), top * (photo.height - side)
        images.append(photo.crop((left, top, left + side, top + side)))
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt").pixel_values
    return [{"pixel_values": batch} for batch in pixels.split(4)]
