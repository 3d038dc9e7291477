"""The error rates of `try` and `confirm`, in seeded simulations of histories of 30 versions."""

import pytest

from tests.support.simulated_loop import Simulation

VERSIONS = 30


@pytest.mark.slow
def test_among_equal_versions_confirm_rarely_reports_a_gain(store):
    simulation = Simulation(store, seed=0)
    histories = [simulation.kept([0] * VERSIONS) for _ in range(40)]
    gains = sum(len(kept) > 1 and simulation.confirm(0) == "better" for kept in histories)
    assert gains <= 0.05 * len(histories)


def test_confirm_alone_holds_its_level(store):
    """So it holds whatever `try` has kept."""
    simulation = Simulation(store, seed=1)
    assert sum(simulation.confirm(0) == "better" for _ in range(400)) <= 0.05 * 400


@pytest.mark.slow
def test_a_gain_of_three_times_the_seeds_noise_is_kept(store):
    simulation = Simulation(store, seed=2)
    places = [*range(1, VERSIONS)] * 2  # later versions cannot change whether it was kept
    kept = sum(place in simulation.kept([0] * place + [3]) for place in places)
    assert kept >= 0.8 * len(places)
