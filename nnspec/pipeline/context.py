"""The spec or model under check. Data is read and models are trained on demand, at most once."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from nnspec.claims.core.results import Result
from nnspec.claims.core.weights import build_untrained_model
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.claims.kinds.context import ClaimContext, load_available_splits
from nnspec.data.fitted_scope import parse_claim
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.errors import NnspecError
from nnspec.model.model import Model
from nnspec.model.serialization import is_model_file
from nnspec.pipeline.errors import EnforcementError
from nnspec.pipeline.train import TrainingOutcome, load_or_train_model, train_and_enforce, train_runs
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.loading import SpecLike, load_spec


class CheckContext(ClaimContext):
    def __init__(
        self,
        source: Model | SpecLike,
        config: SearchConfig,
        overrides: Mapping[str, Any] | None = None,
        data_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._user_model: Model | None = None
        if isinstance(source, Model) or (path and is_model_file(path)):
            self._user_model = load_or_train_model(source, overrides, data_dir)
            self.spec = self._user_model.spec
        else:
            self.spec = load_spec(source, overrides, data_dir)
        self.label, self.config = str(source) if path else self.spec.name, config
        self._cache: dict[object, Any] = {}

    @property
    def model(self) -> Model:
        return self._user_model or self._compute_once("outcome", self._train_model).model

    @cached_property
    def untrained_model(self) -> Model:
        """The model for claims that do not depend on the trained weights."""
        if self._user_model or isinstance(self._cache.get("outcome"), TrainingOutcome):
            model = self.model
            return build_untrained_model(self.spec, model.fitted, load_available_splits(model))
        splits = DataSources(self.spec).load_splits(self.spec.training.seed)
        return build_untrained_model(self.spec, fit_preprocessing(self.spec, splits.train), splits)

    def train_runs(self, count: int) -> list[Model]:
        first_seed = self.spec.training.seed + self.config.seed * count
        data = self._user_model.user_data if self._user_model else None
        return self._compute_once(count, lambda: train_runs(self.spec, count, data, first_seed))

    def parse_claim(self, name: str, model: Model | None = None) -> ParsedClaim:
        return parse_claim(self.spec, name, model.fitted if model else None)

    def get_enforced_result(self, name: str) -> Result | None:
        """Return the verdict that training has reached on an enforced claim, if checking would repeat it."""
        outcome = self._cache.get("outcome")
        if not isinstance(outcome, TrainingOutcome) or self.config != SearchConfig():
            return None
        return next(
            (replace(result, spec=self.label) for result in outcome.results if result.name == name), None
        )

    def _train_model(self) -> TrainingOutcome:
        """An enforced claim that is not proved is a failed claim here, and not an error."""
        try:
            return train_and_enforce(DataSources(self.spec))
        except EnforcementError as error:
            return TrainingOutcome(error.model, error.results.claims)

    def _compute_once[T](self, key: object, compute: Callable[[], T]) -> T:
        """Cache the result of `compute` or its error, so that a failed training is not repeated."""
        if key not in self._cache:
            try:
                self._cache[key] = compute()
            except NnspecError as error:
                self._cache[key] = error
        if isinstance(self._cache[key], NnspecError):
            raise self._cache[key]
        return cast(T, self._cache[key])
