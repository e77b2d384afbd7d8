import numpy as np
import pytest
from PIL import Image

from nnspec.data.readers import images as pictures
from nnspec.data.readers import tables
from nnspec.data.readers.tables import read_table
from nnspec.errors import NnspecError
from nnspec.spec.loading import load_spec

GRAYSCALE_INPUT = {"type": "image", "size": [1, 2], "color": False}


def test_subdirectory_names_are_class_labels(tmp_path):
    for name, colour in (("red/10.PNG", "red"), ("red/9.bmp", "maroon"), ("blue/1.png", "blue")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (9, 5), colour).save(tmp_path / name)
    (tmp_path / "red/._9.bmp").write_text("AppleDouble metadata")
    spec = load_spec(
        {"inputs": {"photo": {"type": "image", "size": [1, 1]}}, "outputs": {"colour": "category"}}
    )
    table = read_table(tmp_path, spec)
    assert table.get_numeric("photo").tolist() == [[0, 0, 255], [128, 0, 0], [255, 0, 0]]
    assert (table.get_categorical("colour").values, table.get_categorical("colour").codes.tolist()) == (
        ["blue", "red"],
        [0, 1, 1],
    )


def test_image_file_is_one_row(tmp_path):
    Image.new("L", (9, 5), 7).save(tmp_path / "scan.png")
    spec = load_spec({"inputs": {"scan": GRAYSCALE_INPUT}, "outputs": {"finding": "binary"}})
    assert read_table(tmp_path / "scan.png", spec, outputs="optional").get_numeric("scan").tolist() == [
        [7, 7]
    ]


def test_relative_paths_orientation_bit_depth_and_alpha_are_applied(read, tmp_path):
    (tmp_path / "in").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(np.array([[10, 200]], np.uint8)).save(tmp_path / "in/rotated.png", exif=exif)
    Image.fromarray(np.array([[256, 65535]], np.uint16)).save(tmp_path / "in/16bit.png")
    Image.new("RGBA", (2, 1)).save(tmp_path / "in/transparent.png")
    (tmp_path / "rows.csv").write_text("x,n\nin/rotated.png,1\nin\\16bit.png,2\nin/transparent.png,3\n,4\n")
    assert read(tmp_path / "rows.csv", x=GRAYSCALE_INPUT) == {
        "x": [[200, 10], [1, 255], [255, 255], [None, None]]
    }


def test_16_bit_pgm_is_scaled(read, tmp_path):
    Image.fromarray(np.array([[256, 32768]], np.uint16)).save(tmp_path / "16bit.pgm")
    assert read({"x": str(tmp_path / "16bit.pgm")}, x=GRAYSCALE_INPUT) == {"x": [[1, 128]]}


@pytest.mark.parametrize("cell", [[7, 7], np.full((1, 2), 7), Image.new("L", (4, 4), 7)], ids=type)
def test_cell_accepts_pixels_or_pillow_image(read, cell):
    assert read({"x": cell}, x=GRAYSCALE_INPUT) == read([{"x": cell}], x=GRAYSCALE_INPUT) == {"x": [[7, 7]]}


@pytest.mark.parametrize(
    ("name", "reason"),
    [("absent.png", "No such file"), ("text.png", "cannot identify"), ("large.png", "the limit is 50")],
)
def test_unreadable_image_error_names_file(read, tmp_path, monkeypatch, name, reason):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 50)
    (tmp_path / "text.png").write_text("not an image")
    Image.new("L", (10, 10)).save(tmp_path / "large.png")
    with pytest.raises(NnspecError, match=f"data:1:1: cannot read the image .*{name}.*{reason}"):
        read({"x": str(tmp_path / name)}, x=GRAYSCALE_INPUT)


def test_images_are_decoded_in_chunks_and_limited_in_total(read, tmp_path, monkeypatch):
    for intensity in range(3):
        Image.new("L", (2, 1), intensity).save(tmp_path / f"{intensity}.png")
    rows = {"x": [str(tmp_path / f"{intensity}.png") for intensity in range(3)], "n": [7, 8, 9]}
    monkeypatch.setattr(tables, "CHUNK_PIXEL_VALUES", 4)
    assert read(rows, x=GRAYSCALE_INPUT, n="number") == {"x": [[0, 0], [1, 1], [2, 2]], "n": [7, 8, 9]}
    (tmp_path / "2.png").unlink()
    with pytest.raises(NnspecError, match="data:3:1: cannot read the image"):
        read(rows, x=GRAYSCALE_INPUT)
    monkeypatch.setattr(tables, "MAX_PIXEL_VALUES", 5)
    with pytest.raises(NnspecError, match="3 images of 2 values"):
        read(rows, x=GRAYSCALE_INPUT)
