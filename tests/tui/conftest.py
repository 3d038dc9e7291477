"""A made-up experiment that the screens can show."""

import pytest

from agpt_core.experiment.presets import Arm, Published
from tests.support.made_up import add_experiment


@pytest.fixture
def study(store, monkeypatch):
    monkeypatch.setenv("AGPT_MEMORY_MB", "16000")
    arms = {
        "real": Arm(published=Published(ppl=7)),
        "wrap": {"synth.method": "wrap"},
        "skip": {"synth.method": "wormhole-v1", "synth.tunnel": "skip"},
    }

    def score(arm, point, seed):
        failed = (arm, seed, point.get("trie.depth")) == ("skip", 3, 32)
        return (
            None
            if failed
            else 7 + seed / 20 + {"real": 0, "wrap": 3, "skip": 9}[arm] / point.get("trie.depth", 1)
        )

    return add_experiment(store, arms, score, sweep={"trie.depth": [4, 32]}, steps=200)
