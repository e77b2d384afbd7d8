"""Spec files for the tests of `nnspec check` and of the pytest plugin."""

import json

from tests.claims.nets import XNOR

TRUE_CLAIM, FALSE_CLAIM = {"always": "y == (x1 == x2)"}, {"always": "y == x1"}


def write_claims(path, **claims):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(XNOR | {"claims": claims}))
    return path


def create_spec_directory(root):
    """Return a directory with a passing, an invalid and a failing spec, and two files that are not specs."""
    write_claims(root / "specs/a.yaml", good=TRUE_CLAIM, known=FALSE_CLAIM | {"expect": "refuted"})
    write_claims(root / "specs/b.yaml", typo={"always": "y == x3"})
    write_claims(root / "specs/c.json", wrong=FALSE_CLAIM)
    (root / "specs/rows.json").write_text('[{"x1": 0}]')
    (root / "specs/compose.yml").write_text("services: {web: {image: shop}}")
    return root / "specs"


def create_linked_directory(root):
    """Return a directory with a true claim, and a symbolic link to a directory with a false one."""
    write_claims(root / "specs/a.yaml", good=TRUE_CLAIM)
    write_claims(root / "elsewhere/b.yaml", wrong=FALSE_CLAIM)
    (root / "specs/linked").symlink_to(root / "elsewhere")
    return root / "specs"
