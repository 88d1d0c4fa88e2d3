"""The on-disk format of a result directory. No other package depends on its details."""
