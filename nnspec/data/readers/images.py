"""Decoding of images to pixel vectors, from a table's column or from a directory for each class."""

import warnings
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import get_natural_sort_key
from nnspec.data.readers.batch import PythonBatch, RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ReadRequest
from nnspec.data.readers.literals import CATEGORICAL_NULL_VALUES, is_missing_value, is_pillow_image
from nnspec.data.readers.numbers import read_lists
from nnspec.errors import Location, NnspecError
from nnspec.spec.schema.inputs import ImageInput

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm")
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
PATH_COLUMN, CLASS_COLUMN = "path", "label"


def read_image_directory(directory: Path, request: ReadRequest) -> RawBatch:
    """List the images in `directory` and its direct subdirectories, whose names are the class labels.

    The columns are `path` and `label`. Each image input's name is an alias of `path`, and the name of a
    spec's only output is an alias of `label`.
    """
    files = [
        file
        for file in (
            path.relative_to(directory) for pattern in ("*", "*/*") for path in directory.glob(pattern)
        )
        if file.suffix.lower() in IMAGE_SUFFIXES
        and not any(segment.startswith(".") for segment in file.parts)
    ]
    if not files:
        raise NnspecError(
            "this directory and its subdirectories contain no images",
            "Give a table, or a directory with a subdirectory of images for each class.",
            Location(str(directory)),
        )
    files.sort(key=lambda file: get_natural_sort_key(str(file)))
    return _build_image_batch(files, request, SourceMetadata(str(directory), directory))


def read_image_file(path: Path, request: ReadRequest) -> RawBatch:
    """Return one unlabeled row, with the columns of `read_image_directory`."""
    return _build_image_batch([Path(path.name)], request, SourceMetadata(str(path), path.parent))


def _build_image_batch(files: list[Path], request: ReadRequest, metadata: SourceMetadata) -> RawBatch:
    """Return a row for each of `files`, which are relative to `metadata.base_directory`."""
    paths, labels = [file.as_posix() for file in files], [file.parent.name or None for file in files]
    columns: dict[str, list[Any]] = {PATH_COLUMN: paths, CLASS_COLUMN: labels}
    if spec := request.spec:
        columns |= {name: paths for name, input_spec in spec.inputs.items() if input_spec.type == "image"}
        columns |= dict.fromkeys(spec.outputs, labels) if len(spec.outputs) == 1 else {}
    return PythonBatch(columns, metadata)


def read_images(batch: RawBatch, name: str, input_spec: ImageInput, rows: slice) -> NDArray[Any]:
    """Return `rows` of the column `name` as `[rows, height * width * channels]`, with NaN if missing.

    A cell is a path, the bytes of an image file, a Pillow image, or an array of pixel values.
    """
    list_cells = batch.get_list_cells(name)
    if list_cells is not None and not any(map(is_pillow_image, list_cells)):
        return read_lists(batch, name, input_spec.width, ())[rows]
    row_indices = np.arange(*rows.indices(batch.row_count))
    cells, base_directory = batch.dictionary_encode(name, row_indices), batch.metadata.base_directory

    def decode_cell(code: int, cell: Any) -> NDArray[np.uint8] | None:
        if is_missing_value(cell) or (
            isinstance(cell, str) and cell.strip().casefold() in CATEGORICAL_NULL_VALUES
        ):
            return None
        try:
            return _decode_image(cell, base_directory, input_spec)
        except Exception as error:  # Pillow's decoders raise many exception types.
            image_name = repr(cell) if isinstance(cell, str | Path) else name
            raise batch.make_error(
                int(row_indices[cells.find_first_row(code)]),
                name,
                f"cannot read the image {image_name}: {getattr(error, 'strerror', None) or error}",
                f"Paths are relative to {base_directory.absolute()}. Correct or remove this row.",
            ) from None

    from concurrent.futures import ThreadPoolExecutor

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        images = [*pool.map(decode_cell, range(len(cells.values)), cells.values), None]
    has_missing = any(images[code] is None for code in cells.codes)
    pixels = np.empty((len(row_indices), input_spec.width), np.float32 if has_missing else np.uint8)
    for row, code in enumerate(cells.codes):
        pixels[row] = np.nan if (image := images[code]) is None else image
    return pixels


def open_image(cell: Any, base_directory: Path) -> Image:
    """Open an image lazily: its size is read, and its pixels are not decoded yet."""
    from PIL import Image

    if isinstance(cell, Image.Image):
        return cell.copy()
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    file = BytesIO(cell) if isinstance(cell, bytes) else base_directory / str(cell).strip().replace("\\", "/")
    return Image.open(file, formats=IMAGE_FORMATS)


def _decode_image(cell: Any, base_directory: Path, input_spec: ImageInput) -> NDArray[np.uint8]:
    """Apply the EXIF orientation, composite on white, resize, and flatten to `[input_spec.width]`."""
    from PIL import Image, ImageOps

    height, width = input_spec.size
    with open_image(cell, base_directory) as original:
        if original.width * original.height > MAX_PIXELS:
            raise ValueError(
                f"it is {original.width} by {original.height}, and the limit is {MAX_PIXELS:,} pixels"
            )
        original.draft(None, (4 * max(input_spec.size),) * 2)
        image = ImageOps.exif_transpose(original)
    # Pillow's `convert` would clip 16-bit greyscale values to 255.
    if image.mode.startswith("I;16") or (image.mode, original.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if input_spec.color else "L")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).ravel()
