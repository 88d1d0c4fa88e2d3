"""Running jobs on all cores or on a cluster."""
