"""Finding plugins, and looking up what they register."""
