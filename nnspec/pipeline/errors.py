"""The error of a training whose enforced claims are not all proved."""

from typing import TYPE_CHECKING

from nnspec.errors import NnspecError

if TYPE_CHECKING:
    from nnspec.claims.core.results import Results
    from nnspec.model.model import Model


class EnforcementError(NnspecError):
    """An enforced claim is not proved on the trained weights. `problems` has the reason for each."""

    model: Model
    """The model that the verdicts are about."""
    results: Results
    """The verdict on each enforced claim, except those of the kind `robust`."""
