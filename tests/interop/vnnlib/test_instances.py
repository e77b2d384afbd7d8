"""Reading a list of instances."""

import pytest

from nnspec.errors import NnspecError
from nnspec.interop.vnnlib.instances import Instance, read_instances


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_spreadsheet_delimiters_are_read(delimiter, tmp_path):
    (path := tmp_path / "all.csv").write_text("n.onnx,p.vnnlib,9.5\nn.onnx,q.vnnlib".replace(",", delimiter))
    expected = [Instance("n.onnx", "p.vnnlib", 9.5), Instance("n.onnx", "q.vnnlib", 300)]
    assert read_instances(path, None, 300) == expected


@pytest.mark.parametrize("timeout", ["nan", "0", "-1", "soon"])
def test_invalid_timeout_is_rejected_with_its_line(timeout, tmp_path):
    (path := tmp_path / "all.csv").write_text(f"n.onnx,p.vnnlib,9\nn.onnx,p.vnnlib,{timeout}")
    with pytest.raises(NnspecError, match=r"all\.csv:2: expected .* with SECONDS above 0"):
        read_instances(path, None, 300)
