"""Decode an image as a person sees it, and write one as a data URL.

A copy of this file is saved with each released model, so it must import nothing from burnish.
"""

import base64
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 64_000_000
# Not all that Pillow knows: for some formats it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ORIENTATION = 0x0112  # the EXIF tag
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels. Shrink it"


class BadImage(ValueError):
    """An image cannot be used. The message follows "the image ", and gives the cause and the fix."""


def read_image(file: Path | bytes) -> Image.Image:
    """Return an image in RGB, turned upright, with white behind whatever is transparent."""
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to 8
            image = image.convert("I").point(lambda grey: grey / 257).convert("L")
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, BytesIO(profile), screen, outputMode="RGB") or image
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def upright_size(file: Path | bytes) -> tuple[int, int]:
    """Return the width and the height that `read_image` would give. It decodes no more than it must."""
    with _opened(file) as image:
        return ImageOps.exif_transpose(image).size if image.getexif().get(_ORIENTATION, 1) != 1 else image.size


def data_url(file: Path, longest_side: int) -> str:
    """Return an image as a JPEG file in a data URL, shrunk if it is larger than `longest_side`."""
    image, content = read_image(file), BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.save(content, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def data_url_content(url: str) -> bytes:
    """Return the bytes in a data URL."""
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except ValueError:
        raise BadImage("is a data URL whose base64 is broken. Encode it again") from None


@contextmanager
def _opened(file: Path | bytes) -> Iterator[Image.Image]:
    """Read an image's header and check it. Any fault in the block is the file's too."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(_TOO_LARGE)
            # A camera's MPO file is one photograph with its previews.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise BadImage("has several frames or pages. Save the one that is meant")
            if image.mode == "F":
                raise BadImage("holds floating-point numbers, which have no set brightness. Save it with 8 bits")
            yield image
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage(f"is in none of the formats {', '.join(_FORMATS)}. Convert it") from None
    except (OSError, SyntaxError, ValueError, EOFError, ImageCms.PyCMSError) as error:
        raise BadImage(f"is broken ({getattr(error, 'strerror', None) or error}). Replace it") from error
