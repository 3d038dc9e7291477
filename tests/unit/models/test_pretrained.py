"""A network on the numba engine whose own `initialize` loads weights."""

import numpy as np
import pytest

from agpt_core.models.kinds import MODELS
from agpt_core.models.trigram import TrigramMlp


@pytest.mark.parametrize("loads", [True, False])
def test_weights_that_no_seed_changes_are_pretrained(loads):
    class Started(TrigramMlp):
        def initialize(self, seed, scheme):
            super().initialize(seed, scheme)
            table = max(self.parameters.weights.values(), key=np.size)
            table[:] = np.random.default_rng(0).random(table.shape) if loads else 0

    model = Started(MODELS["trigram-mlp"].options(), 20)
    model.initialize(5, "scaled")
    before = {name: weight.copy() for name, weight in model.tensors().items()}
    assert model.is_pretrained() == loads
    np.testing.assert_equal(dict(model.tensors()), before)
