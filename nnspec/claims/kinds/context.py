"""What the checker of a claim needs besides its model: search settings, data samples and repeated runs."""

from abc import ABC, abstractmethod

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.space import Points
from nnspec.claims.core.text_pool import TextPool
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.data.core.table import Table
from nnspec.data.splits import Splits
from nnspec.data.vocabulary import list_common_words
from nnspec.errors import NnspecError
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions.tree import TextMatch

MAX_SAMPLED_VALUES, MAX_SAMPLED_TEXT_ROWS = 2_000_000, 1024
GENERATED_TEXT_COUNT = 4096


class ClaimContext(ABC):
    """`nnspec.pipeline` implements `train_runs`, so that this package does not depend on training."""

    config: SearchConfig

    @abstractmethod
    def train_runs(self, count: int) -> list[Model]:
        """Return `count` models of the checked spec, trained with consecutive seeds."""

    def build_domain(self, model: Model, parsed: ParsedClaim) -> Domain:
        """Return the domain of `model`, with a pool of candidate texts for each text input."""
        literals = [node.pattern for node in parsed.nodes if isinstance(node, TextMatch)]
        count, pools = int(GENERATED_TEXT_COUNT * self.config.effort), {}
        for name, vocabulary in model.fitted.vocabularies.items():
            columns = [table.get_categorical(name) for table in self._sample_tables(model)]
            texts = [str(column.values[code]) for column in columns for code in column.codes if code >= 0]
            # A stored vocabulary lists no rare word, so those come from the data if it is available.
            words = list(dict.fromkeys([*vocabulary.words, *list_common_words(texts, vocabulary.length)]))
            extended = vocabulary.model_copy(update={"words": words})
            pools[name] = TextPool.from_generated_texts(extended, texts, literals, count, self.config.seed)
        return Domain.from_spec(model.spec, model.fitted, pools)

    def sample_data_points(self, model: Model, domain: Domain) -> Points:
        no_points = np.zeros((0, len(domain.space)))
        return np.concatenate([no_points, *map(domain.to_points, self._sample_tables(model))])

    def _sample_tables(self, model: Model) -> list[Table]:
        rng, preprocessing = np.random.default_rng(self.config.seed), model.fitted
        row_width = len(preprocessing.float64_offset) + len(preprocessing.inputs)
        row_count = MAX_SAMPLED_TEXT_ROWS if preprocessing.vocabularies else MAX_SAMPLED_VALUES // row_width
        tables = load_available_splits(model).tables.values()
        return [table[rng.permutation(len(table))[:row_count]] for table in tables]


def load_available_splits(model: Model) -> Splits:
    """Return the model's data, or no data if it is unreadable, since the search does not require it."""
    try:
        return model.splits or Splits()
    except NnspecError:
        return Splits()
