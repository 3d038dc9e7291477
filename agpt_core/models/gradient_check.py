"""A check of a hand-written backward pass against finite differences."""

import numpy as np

from agpt_core.base.arrays import TOKEN, Doubles, Matrix
from agpt_core.base.errors import RunError
from agpt_core.models.neural import NeuralModel
from agpt_core.nn.batch import Batch

_DIRECTIONS = 6
# A small step suffers from rounding and a large one from a ReLU's kink, so the best one counts.
_STEPS = (3e-2, 1e-2, 3e-3, 1e-3)
_NOISE_FLOOR = 1e-3  # derivatives this small are lost in float32's rounding


def check_gradients(
    model: NeuralModel, batch: Batch | None = None, *, tolerance: float = 0.05, seed: int = 0
) -> dict[str, float]:
    """Compare a model's gradients with central differences of its loss, in random directions.

    It uses random weights, so that no 0 or 1 hides a term, and restores the model's own afterwards.
    A small model gives the most exact check.

    Args:
        model: The model to check.
        batch: The windows to take the loss on. Unset, they are random tokens.
        tolerance: The largest relative error that passes.
        seed: For the weights, the directions and the tokens.

    Returns:
        Each parameter's relative error.

    Raises:
        RunError: It names each parameter whose gradient is wrong.

    Example:
        >>> from agpt_core.models.kinds import TrigramOptions
        >>> from agpt_core.models.trigram import TrigramMlp
        >>> errors = check_gradients(TrigramMlp(TrigramOptions(d_model=8, hidden=8), 11))
        >>> max(errors.values()) < 0.05
        True
    """
    rng = np.random.default_rng(seed)
    parameters = model.parameters
    batch = batch or _random_batch(model, rng)
    saved = parameters.flat.copy()
    try:
        parameters.initialize(rng, "scaled")
        for weight in parameters.weights.values():
            weight += rng.normal(0, 0.1, weight.shape).astype(np.float32)
        gradients = parameters.views(np.full_like(saved, np.nan))
        _loss(model, batch, gradients)
        errors = {
            name: _relative_error(model, batch, name, gradients[name], rng) for name in gradients
        }
    finally:
        parameters.flat[:] = saved
        parameters.version += 1
    wrong = [_described(name, error) for name, error in errors.items() if not error <= tolerance]
    if wrong:
        raise RunError(
            f"The backward pass gives a wrong gradient for {', '.join(wrong)}.",
            "Look first at the one nearest the output.",
        )
    return errors


def _described(name: str, error: float) -> str:
    return f"{name} (never set, or not finite)" if np.isnan(error) else f"{name} ({error:.0%} off)"


def _random_batch(model: NeuralModel, rng: np.random.Generator) -> Batch:
    length = min(model.context, 16)
    tokens = rng.integers(model.vocab_size, size=2 * length + 1, dtype=TOKEN)
    return Batch(model.read(tokens), np.array([0, length]), length)


def _loss(model: NeuralModel, batch: Batch, gradients: dict[str, Matrix]) -> float:
    model.parameters.version += 1
    return model.gradient(batch, gradients, 1 / (len(batch) * batch.length))


def _relative_error(
    model: NeuralModel, batch: Batch, name: str, gradient: Matrix, rng: np.random.Generator
) -> float:
    if not np.isfinite(gradient).all():
        return np.nan
    if not gradient.size:
        return 0.0
    directions = rng.normal(size=(_DIRECTIONS, *gradient.shape))
    directions /= np.linalg.norm(directions, axis=(1, 2), keepdims=True)
    analytic = (directions * gradient).sum(axis=(1, 2))
    errors = []
    for step in _STEPS:
        numeric = _central_differences(model, batch, name, step * directions) / step
        size = np.max([np.linalg.norm(analytic), np.linalg.norm(numeric), _NOISE_FLOOR])
        errors.append(np.linalg.norm(analytic - numeric) / size)
    return float(min(errors))


def _central_differences(
    model: NeuralModel, batch: Batch, name: str, perturbations: Doubles
) -> Doubles:
    """The central difference of the loss, for each perturbation of one parameter."""
    weight = model.parameters.weights[name]
    start = weight.copy()
    unused = model.parameters.views(np.empty_like(model.parameters.flat))
    differences = []
    for perturbation in perturbations:
        weight[:] = start + perturbation
        above = _loss(model, batch, unused)
        weight[:] = start - perturbation
        differences.append((above - _loss(model, batch, unused)) / 2)
    weight[:] = start
    return np.array(differences)
