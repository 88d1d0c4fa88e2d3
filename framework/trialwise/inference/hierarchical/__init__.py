"""The hierarchical engine: a Gaussian group prior over batched likelihoods, on arrays that hold the whole cohort."""
