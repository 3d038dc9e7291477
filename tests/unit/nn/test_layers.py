"""The layers as a plugin's author uses them."""

import re

import numpy as np
import pytest

from agpt_core.base.errors import InputError, RunError
from agpt_core.models.gradient_check import check_gradients
from agpt_core.models.kinds import MODELS, ModelOptions
from agpt_core.models.neural import NeuralModel, flat_tokens
from agpt_core.nn.layers import Embedding, Linear
from agpt_core.nn.parameters import Parameter, Parameters
from tests.support import random_windows
from tests.support.oracles import twins


class Gated(NeuralModel):
    """Two layers read one input, so its gradient is the sum of theirs."""

    def __init__(self):
        self.embedding = Embedding("embedding", 9, 6)
        self.gate = Linear("gate", 6, 9)
        self.up = Linear("up", 6, 9)
        declared = self.embedding.parameters + self.gate.parameters + self.up.parameters
        super().__init__(ModelOptions(seq_len=8), 9, declared)

    def forward(self, tape, windows, last):
        x = self.embedding.forward(tape, flat_tokens(windows[:, -last:]))
        gate, up = tape.saved["factors"] = self.gate.forward(tape, x), self.up.forward(tape, x)
        return gate * up

    def backward(self, tape, d_logits):
        gate, up = tape.saved["factors"]
        d_x = self.gate.backward(tape, d_logits * up) + self.up.backward(tape, d_logits * gate)
        self.embedding.backward(tape, d_x)


class DropsATerm(Gated):
    def backward(self, tape, d_logits):
        gate, up = tape.saved["factors"]
        self.gate.backward(tape, d_logits * up)
        self.embedding.backward(tape, self.up.backward(tape, d_logits * gate))


class SkipsALayer(Gated):
    def backward(self, tape, d_logits):
        gate, _ = tape.saved["factors"]
        self.embedding.backward(tape, self.up.backward(tape, d_logits * gate))


def test_the_gradients_of_two_layers_can_be_added():
    def twin(w, windows):
        x = w["embedding"][windows]
        return twins.linear(w, "gate", x) * twins.linear(w, "up", x)

    model = Gated()
    twins.assert_gradients_match(model, twins.randomize(model), random_windows(2, 9, 9), twin)


def test_the_gradient_check_passes_a_sound_model_and_leaves_its_weights():
    model = Gated()
    model.initialize(0, "scaled")
    before = model.parameters.flat.copy()
    assert max(check_gradients(model).values()) < 0.01
    np.testing.assert_array_equal(model.parameters.flat, before)


@pytest.mark.parametrize(
    "kind",
    [kind for kind in MODELS if kind.neural and kind.engine == "numba"],
    ids=lambda k: k.name,
)
def test_the_gradient_check_passes_the_built_in_models(kind):
    model = kind.load()(kind.options(), 65)
    assert check_gradients(model).keys() == model.parameters.weights.keys()


@pytest.mark.parametrize(
    ("model", "named"),
    [(DropsATerm, r"for embedding \(\d+% off\)\.$"), (SkipsALayer, r"gate.weight \(never set")],
)
def test_the_gradient_check_names_what_is_wrong(model, named):
    with pytest.raises(RunError) as caught:
        check_gradients(model())
    assert re.search(named, caught.value.message)


def test_two_layers_cannot_have_one_name():
    with pytest.raises(InputError, match=r"named 'up\.weight'"):
        Parameters(Linear("up", 2, 2).parameters + Linear("up", 2, 3).parameters)


def test_a_parameter_may_have_a_start_of_its_own():
    parameters = Parameters(
        [
            Parameter("wide", (100, 100), "output", std=3),
            Parameter("zero", (4, 2), "output", std=0),
            Parameter("set", (1, 2), "bias", fill=(1, 0.5)),
        ]
    )
    parameters.initialize(np.random.default_rng(0), "published")
    assert parameters.weights["wide"].std() == pytest.approx(3, rel=0.05)
    assert not parameters.weights["zero"].any()
    assert parameters.weights["set"].tolist() == [[1, 0.5]]
