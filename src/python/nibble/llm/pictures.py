"""Reads picture files as a viewer shows them. Nothing here opens a URL."""

import base64
import io
import warnings
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

import numpy as np

from nibble import Error

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_MOST_BYTES, DEFAULT_MOST_PIXELS = 20 << 20, 1 << 26
# Of the others that Pillow knows, EPS would start Ghostscript.
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


def bytes_of_url(url: str) -> bytes:
    """The file in a data: URL. Its media type is not looked at, since clients often give a wrong one."""
    header, comma, payload = url.partition(",")
    if not (header[:5].lower() == "data:" and comma):
        raise Error("it must be a data: URL, such as data:image/png;base64,..., since the server fetches nothing")
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        return base64.b64decode(b"".join(data.split()), validate=True) if header.lower().endswith(";base64") else data
    except ValueError as error:
        raise Error(f"its data: URL is not valid base64: {error}") from error


def read_picture(data: bytes, most_pixels: int = DEFAULT_MOST_PIXELS) -> "Image":
    """Upright, in 8-bit RGB, and on white where it is transparent. Of an animation it is the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > most_pixels:
            size = f"{picture.width} x {picture.height}"
            raise Error(f"it has {size} pixels, and the limit is {most_pixels} (--max-image-pixels)")
        return _as_rgb(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError as error:
        raise Error(f"it is in none of the formats {', '.join(FORMATS)}, or its header is damaged") from error
    except Image.DecompressionBombError as error:
        raise Error(f"it has too many pixels: {error}") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise Error(f"it is damaged or cut short: {error}") from error


def _as_rgb(picture: "Image") -> "Image":
    from PIL import Image, ImageCms

    if picture.mode in ("I", "F"):
        raise Error("its samples are signed or have 32 bits, so it does not say what white is. Save it with 8 or 16")
    if picture.mode.startswith("I;16"):
        # Pillow would clip these at 255.
        samples = np.asarray(picture)
        if (clear := picture.info.get("transparency")) is not None:
            samples = np.where(samples == clear, 0xFFFF, samples)
        picture = Image.fromarray((samples >> 8).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
        except ImageCms.PyCMSError as error:
            raise Error(f"its colour profile is damaged, or not for CMYK: {error}") from error
        return transform.apply(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
