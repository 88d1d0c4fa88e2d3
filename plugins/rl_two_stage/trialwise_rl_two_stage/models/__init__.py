"""The likelihoods."""
