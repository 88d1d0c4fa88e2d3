import numpy as np

from trialwise.compiled.lanes import SINGLE_WIDTH, rows
from trialwise.inference.hierarchical import kernels


def test_surrogate_evidence_is_bounded_under_nearly_singular_priors():
    size = 8
    tiles = (16, SINGLE_WIDTH)
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((*tiles, size, size)))[0]
    precisions = axes * np.logspace(0, 10, size) @ axes.mT
    sites = tuple(np.float32(part) for part in (np.zeros((1, size)), np.zeros((1, size)), 5 * np.eye(size)[None]))
    residuals = np.empty((size, 1, 0, *tiles), np.float32)
    log_evidence = np.empty((1, *tiles), np.float32)
    kernels.transport_residuals(
        sites,
        np.zeros(1, np.int64),
        np.ones((size, 1, *tiles), np.float32),
        precisions.transpose(2, 3, 0, 1).astype(np.float32, order="C")[None],
        residuals,
        rows(size + 2, size, dtype=np.float32),
        (residuals.copy(), residuals[0].copy(), log_evidence),
    )
    # The site's likelihood is at most 1, and so is its mean under any prior.
    assert (log_evidence + np.linalg.slogdet(precisions)[1] / 2 <= 0).all()
