"""Histories of made-up versions, decided by the real rule."""

import math
from dataclasses import replace

import numpy as np

from agpt_core.base.limits import DEFAULT_TRY_SEEDS
from agpt_core.experiment.metrics import Metrics
from agpt_core.runs.comparison.history import (
    BEST_ARM,
    CONFIRMING_SEEDS,
    FIRST_ARM,
    FIRST_SEEDS,
    Confirmation,
    decide,
)
from tests.support.made_up import add_experiment

BLOCKS = 50
BLOCK_LENGTH = 1000
SEED_NOISE = 0.005  # the sd of a run's loss


class Simulation:
    """A run's loss on a block is that of its version, plus three kinds of noise.

    Its seed shifts all blocks alike, and each block apart: together that is `SEED_NOISE`. And each
    version has its own luck with each text, which no number of seeds averages out.
    """

    def __init__(self, store, seed, by_block=0.25, text_luck=0.3):
        (self.template,) = add_experiment(store, {"a": {}}, lambda *_: 5.0, seeds=[1])
        self.experiment = store.experiment(self.template.experiment)
        self.rng = np.random.default_rng(seed)
        self.by_block = by_block
        self.text_luck = text_luck
        self.count = 0

    def _blocks(self, sd_of_mean):
        return self.rng.normal(0, sd_of_mean * math.sqrt(BLOCKS), BLOCKS)

    def version(self, gain, first_seeds=FIRST_SEEDS, arm="a"):
        """A function from a count of seeds to that many runs. `gain` is in `SEED_NOISE`."""
        self.count += 1
        name, steps = f"version-{self.count}", self.count
        own = 1.5 - gain * SEED_NOISE + self._blocks(self.text_luck * SEED_NOISE)
        runs = []

        def first(count):
            launched = max(count, first_seeds) - len(runs)
            for _ in range(launched):
                shift = self.rng.normal(0, SEED_NOISE * math.sqrt(1 - self.by_block))
                losses = own + shift + self._blocks(SEED_NOISE * math.sqrt(self.by_block))
                runs.append(self._run(name, arm, steps, len(runs) + 1, launched, losses))
            return runs[:count]

        return first

    def _run(self, name, arm, steps, seed, launched, losses):
        self.count += 1
        nll = float(losses.mean())
        scores = {
            "nll": nll,
            "ppl": math.exp(nll),
            "bpc": nll / math.log(2),
            "positions": BLOCKS * BLOCK_LENGTH,
            "block_losses": (losses * BLOCK_LENGTH).tolist(),
            "block_characters": [BLOCK_LENGTH] * BLOCKS,
        }
        config = self.template.config
        return replace(
            self.template,
            id=f"{name}.{seed}",
            number=self.count,
            experiment=name,
            arm=arm,
            launched_seeds=launched,
            config=replace(config, seed=seed, settings=config.settings | {"train.steps": steps}),
            metrics=Metrics({**self.template.metrics, **scores}),
        )

    def kept(self, gains):
        """The places of the versions that became the best, of those tried in this order."""
        best, places = self.version(gains[0]), [0]
        for place, gain in enumerate(gains[1:], 1):
            version = self.version(gain)
            if self._decide(version, best).became_best:
                best = version
                places.append(place)
        return places

    def _decide(self, version, best):
        best(FIRST_SEEDS)
        return decide(lambda count: (version(count), best(count)), DEFAULT_TRY_SEEDS)

    def confirm(self, gain):
        """The verdict on a version with that gain over the first, on another text and seeds."""
        sides = [
            self.version(own, CONFIRMING_SEEDS, arm)(CONFIRMING_SEEDS)
            for own, arm in ((0, FIRST_ARM), (gain, BEST_ARM))
        ]
        experiments = [
            replace(self.experiment, id=runs[0].experiment, loop={"metric": None}) for runs in sides
        ]
        return Confirmation(experiments, [*sides[0], *sides[1]]).tested().verdict
