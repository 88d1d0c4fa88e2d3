"""Planning and executing work that consists of many jobs."""
