"""A checkpoint belongs to the enforced claims that it was trained with."""

import pytest

import nnspec
from nnspec.model.serialization import RunIdentity, read_checkpoint, write_checkpoint

SPEC = {"inputs": {"x": "number"}, "outputs": {"y": "number"}, "training": {"epochs": 1}}
ENFORCED = {"always": "y >= 0", "enforce": True}


def test_only_enforced_claims_are_part_of_the_identity(tmp_path):
    config = nnspec.train(SPEC, {"x": [0.0, 1], "y": [0.0, 1]}).record.config

    def build_identity(claims):
        return RunIdentity(nnspec.load_spec(SPEC | {"claims": claims}), "", "", config, [1, 1, 1])

    path = tmp_path / "m.checkpoint"
    write_checkpoint(path, build_identity({"positive": ENFORCED}), (), {}, 7, is_format_1=False)
    assert (
        read_checkpoint(path, build_identity({"renamed": ENFORCED, "other": {"always": "y < 9"}}), ())[2] == 7
    )
    for claims in {}, {"positive": ENFORCED | {"always": "y >= 1"}}:
        with pytest.raises(nnspec.NnspecError, match="a change in the enforced claims"):
            read_checkpoint(path, build_identity(claims), ())
