"""Turns one image file of any size, mode, depth and rotation into bytes of brightness."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.core.extras import install
from tierfed.data.sources import reading

# Pillow can read more, but some of its other formats run outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112


@contextmanager
def _opened(where: str, data: bytes) -> Iterator[Image.Image]:
    # Decoders raise errors of many types on damaged files.
    with reading(where, Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image = (
                _dicom(where, data)
                if data[128:132] == b"DICM"
                else Image.open(io.BytesIO(data), formats=_FORMATS)
            )
        except UnidentifiedImageError:
            raise OSError("it is damaged, or not an image") from None
        yield image


def peek(where: str, data: bytes) -> tuple[tuple[int, int], bool]:
    """An image's upright height and width, and whether it is stored in colour."""
    with _opened(where, data) as image:
        turned = image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1], Image.getmodebase(image.mode) != "L"


def decode(where: str, data: bytes, shape: tuple[int, ...]) -> Array:
    with _opened(where, data) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (4 * max(shape[1:]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(np.asarray(image))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return _fitted(image, shape)


def reshape(planes: Array, shape: tuple[int, ...]) -> Array:
    return _fitted(Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)), shape)


def _fitted(image: Image.Image, shape: tuple[int, ...]) -> Array:
    channels, height, width = shape
    grey = channels == 1 or Image.getmodebase(image.mode) == "L"
    image = image.convert("L" if grey else "RGB").resize((width, height), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _eight_bits(values: Array) -> Image.Image:
    """Sensors often fill only 12 bits of 16, so white is the least usual full scale that holds the image."""
    scales = (1, 255, 4095, 65535) if values.dtype.kind == "f" else (255, 4095, 65535)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= scales[-1]:
        low, high = 0, next(scale for scale in scales if high <= scale)
    return _stretched(values, low, high)


def _stretched(values: Array, low: float, high: float) -> Image.Image:
    return Image.fromarray(np.round((values - low) * (255 / ((high - low) or 1))).astype(np.uint8))


def _dicom(where: str, data: bytes) -> Image.Image:
    """The first frame, as a viewer shows it: through its stored window, with bone white."""
    try:
        import pydicom
        from pydicom.pixels import processing, utils
    except ImportError:
        raise InputError(f"Reading {where} needs DICOM support. {install('dicom')}") from None
    record = pydicom.dcmread(io.BytesIO(data))
    if record.Rows * record.Columns > (Image.MAX_IMAGE_PIXELS or np.inf):
        raise OSError(f"it has {record.Rows} x {record.Columns} pixels, which is over the limit")
    values = utils.pixel_array(record, index=0)
    if record.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, record)
    if values.ndim == 2:
        values = processing.apply_voi_lut(processing.apply_modality_lut(values, record), record)
    values = values.astype(np.float32) * (-1 if record.PhotometricInterpretation == "MONOCHROME1" else 1)
    return _stretched(values, float(values.min()), float(values.max()))
