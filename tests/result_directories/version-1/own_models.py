"""The plugin that `own-models` was fitted with. An edit would spoil the test that it is not taken for edited."""

import numpy as np

import trialwise as tw


@tw.loop_model("two-stage", tw.Parameter("stay", 0, 1))
def Sticky(trials, stay):
    p = np.full(len(trials.action1), 0.5)
    p[1:] = np.where(trials.action1[1:] == trials.action1[:-1], stay, 1 - stay)
    return p, np.full(len(p), 0.5)


class Coin(tw.Model):
    name = family = "Coin"
    task, parameters = "two-stage", (tw.Parameter("p", 0, 1), tw.Parameter("unused"))

    def likelihood(self, subject):
        right = np.stack([subject.trials.action1, subject.trials.action2])[..., None] == 1
        return lambda vectors: subject.log_likelihood(np.where(right, vectors[:, 0], 1 - vectors[:, 0]))

    def predict(self, subject, vectors, seed):
        p = vectors[0, 0]
        return {f"p_{name}": np.where(getattr(subject.trials, name) == 1, p, 1 - p) for name in ("action1", "action2")}


class Fragile(Coin):
    name = family = "Fragile"

    def likelihood(self, subject):
        if subject.id == "2":
            raise ValueError("not this one")
        return super().likelihood(subject)


models = [Coin(), Fragile()]
