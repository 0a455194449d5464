"""Image files as a model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming
from netconv.ir.types import Array, Shape, TensorType

_EXAMPLES = {"--mean": "0.485,0.456,0.406", "--std": "0.229,0.224,0.225"}
_MODES: dict[object, str] = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow knows the extensions of these formats, but cannot decode them by itself.
_OTHER_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF")


@dataclass(frozen=True)
class ImageOptions:
    """How to preprocess an image: resize it, crop its centre, subtract `mean` and divide by `std`."""

    size: Shape | None = None  # height and width, or one number
    crop: Shape | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, resize: object = None, crop: object = None, mean: object = None, std: object = None) -> "ImageOptions":
        def sizes(given: object, option: str) -> Shape | None:
            return None if given is None else tuple(map(int, _numbers(given, option)))

        return cls(
            size=sizes(resize, "--resize"),
            crop=sizes(crop, "--crop"),
            mean=cls.mean if mean is None else _numbers(mean, "--mean"),
            std=cls.std if std is None else _numbers(std, "--std"),
        )

    def as_keywords(self) -> dict[str, Sequence[float]]:
        """Returns the arguments of `of` that are not at their defaults."""
        fields = {"resize": "size", "crop": "crop", "mean": "mean", "std": "std"}
        return {key: getattr(self, n) for key, n in fields.items() if getattr(self, n) != getattr(ImageOptions, n)}


def _numbers(given: Any, option: str) -> tuple[float, ...]:
    try:
        values = tuple(np.ravel(given).astype(float, casting="same_kind").tolist())
    except (TypeError, ValueError):
        values = ()
    is_valid = bool(values) and all(map(math.isfinite, values))
    if option in ("--resize", "--crop"):
        is_valid = is_valid and len(values) <= 2 and all(value.is_integer() and value > 0 for value in values)
    elif option == "--std":
        is_valid = is_valid and 0 not in values
    if not is_valid:
        shown = ",".join(f"{value:g}" for value in values) or given
        raise NetconvError(f"{option} takes numbers such as {_EXAMPLES.get(option, '224,224')}, not {shown!r}.")
    return values


def is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix not in (".npy", ".npz") and suffix in Image.registered_extensions()


def is_picture(path: Path) -> bool:
    """Returns whether Pillow can decode the file by itself, unlike a document, a video or a data file."""
    return is_image(path) and Image.registered_extensions()[path.suffix.lower()] not in _OTHER_FORMATS


def read_images(paths: Sequence[Path], kind: TensorType, options: ImageOptions) -> Array:
    """Reads a batch in the input's layout. Floats run from 0 to 1 before mean and std. Integers stay 0 to 255."""
    shape = kind.shape or (None, 3, None, None)
    is_channels_first = len(shape) in (3, 4) and shape[-3] in _MODES and (shape[-3] == 3 or shape[-1] != 3)
    if kind.dtype is None or not (is_channels_first or (len(shape) in (3, 4) and shape[-1] in _MODES)):
        raise NetconvError(f"{paths[0]} is an image, and the input {kind} has no axis of 1, 3 or 4 channels.")
    channels, height, width = shape[-3:] if is_channels_first else (shape[-1], *shape[-3:-1])
    if not {len(options.mean), len(options.std)} <= {1, channels}:
        raise NetconvError(f"--mean and --std take one number, or one for each of the {channels} channels.")
    if kind.dtype.kind != "f" and options != ImageOptions(options.size, options.crop):
        raise NetconvError(f"--mean and --std need a float input, and this one is {kind.dtype}.")
    is_mask = kind.dtype.kind == "b"
    if not is_mask and not np.can_cast(np.uint8, kind.dtype):
        raise NetconvError(
            f"{paths[0]} has pixels from 0 to 255, which the input {kind} cannot hold. "
            "Quantize them as the model expects, and give them as .npy."
        )
    pixels = [_read(path, _MODES[channels], options, (height, width), is_mask) for path in paths]
    if len({item.shape for item in pixels}) > 1:
        raise NetconvError("The images differ in size. Give --resize H,W.")
    batch = np.stack(pixels)
    if kind.dtype.kind == "f":
        batch = (batch / np.float32(255) - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)
        if np.abs(batch).max() > np.finfo(kind.dtype).max:
            raise NetconvError(f"With this --mean and --std, {paths[0]} overflows the {kind.dtype} input. Raise --std.")
    batch = np.moveaxis(batch, -1, 1) if is_channels_first else batch
    return np.ascontiguousarray(batch[0] if len(shape) == 3 and len(batch) == 1 else batch, kind.dtype)


def _read(path: Path, mode: str, options: ImageOptions, declared: Sequence[object], is_mask: bool) -> Array:
    with blaming(path):
        image = _decode(path, mode)
        if is_mask and any(np.count_nonzero(band.histogram()[1:]) > 1 for band in image.split()):
            raise NetconvError("it has shades, and a bool input takes a mask. Threshold it, or give it as .npy.")
        height, width = _resized(image.size[::-1], options, declared)
        rows, columns = (options.crop[0], options.crop[-1]) if options.crop else (height, width)
        if rows > height or columns > width:
            raise NetconvError(f"it is resized to {height},{width}, which is less than --crop. Raise --resize.")
        if height * width > (Image.MAX_IMAGE_PIXELS or math.inf) * 2:
            raise NetconvError(f"it would be resized to {height},{width}, which is too large. Give --resize H,W.")
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
    # Each band is resized alone, since Pillow would multiply the colours by alpha, and lose them at alpha 0.
    bands = (np.asarray(band.resize((width, height), resampling)) for band in image.split())
    return np.dstack([band[top : top + rows, left : left + columns] for band in bands])


def _resized(own: Sequence[int], options: ImageOptions, declared: Sequence[object]) -> Sequence[int]:
    """Returns the height and width to resize to.

    Before a crop, an image keeps its proportions, and its longer side is rounded down, as in torchvision.
    """
    if options.crop and len(options.size or ()) < 2:
        shorter = options.size[0] if options.size else max(options.crop)
        return [shorter * side // min(own) for side in own]
    wanted = (options.size[0], options.size[-1]) if options.size else declared
    return [given if isinstance(given, int) else side for given, side in zip(wanted, own, strict=True)]


def _decode(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
            raise NetconvError("it has more than 8 bits for each channel. Scale it, and give it as .npy.")
        # Pillow must go through RGBA to convert a palette with transparency without a warning, or Lab to grey.
        return (image.convert("RGBA") if image.mode in ("P", "LAB") else image).convert(mode)
    except Image.DecompressionBombError as error:
        raise NetconvError(str(error)) from error
    except (NetconvError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        if isinstance(error, OSError) and error.errno:
            raise
        detail = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        raise NetconvError(f"it cannot be read as a picture{detail}. Save it anew as PNG or JPEG.") from error
