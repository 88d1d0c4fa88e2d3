"""One module for each command of the Python API and the command line."""
