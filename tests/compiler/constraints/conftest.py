import pytest

from nnspec.claims.proof import prove


@pytest.fixture(autouse=True, scope="module")
def disable_general_verifier():
    """Only the structural proofs remain, so that a claim that they miss fails a test quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prove, "solve_strategies", lambda *_: prove.ProofResult(False, 0.0, "disabled"))
        yield
