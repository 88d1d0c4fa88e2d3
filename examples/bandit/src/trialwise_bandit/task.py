"""Two arms, of which the better one pays 80% of the time and changes every 40 trials."""

from typing import NamedTuple

import numpy as np

import trialwise as tw
from trialwise.simulation import settle


class BanditTrials(NamedTuple):
    arm: np.ndarray
    payout: np.ndarray


class Bandit(tw.Task):
    """A choice between two arms, and a payout of 0 or 1."""

    name = "bandit"
    required = events = ("arm", "payout")
    observed = ("arm",)
    probabilities = ("p_arm",)
    chance = 0.5

    def tidy(self, table, order):
        arms = table.labels("arm")
        payout = table.numbers("payout")
        if len(arms.values) != 2:
            raise tw.InputError(f"The column 'arm' must have two labels, and has {', '.join(arms.values)}.")
        table.refuse((arms.codes >= 0) & ~np.isin(payout, (0, 1)), "the payout must be 0 or 1.")
        notes = [f"Arms: {' and '.join(arms.values)}. {np.sum(arms.codes < 0)} trials with no choice are left out."]
        return tw.Tidy({"arm": arms.codes, "payout": (payout == 1).astype(int)}, notes)

    def subject(self, id, columns, rows):
        used = columns["arm"] >= 0
        trials = BanditTrials(columns["arm"][used], columns["payout"][used])
        return tw.Subject(id, trials, rows[used], np.ones((1, used.sum()), dtype=bool), (slice(0, used.sum()),))

    def design(self, n_trials, rng):
        zeros = np.zeros(n_trials or 200, dtype=int)
        return {"trial": np.arange(1, len(zeros) + 1), "arm": zeros, "payout": zeros}

    def simulate(self, model, vectors, design, rng):
        trial = np.arange(len(design["arm"]))
        uniforms = rng.random(len(trial))
        better = trial // 40 % 2

        def build_columns(arms):
            return design | {"arm": arms, "payout": (uniforms < np.where(arms == better, 0.8, 0.2)).astype(int)}

        def predict_choices(arms):
            return model.predict(self.subject("", build_columns(arms), trial), vectors, seed=0)["p_arm"]

        return build_columns(settle(predict_choices, rng.random(len(trial))))
