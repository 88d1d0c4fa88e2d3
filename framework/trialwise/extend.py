"""The plugin API beyond the `tw.*` names. It lazily re-exports the names in `extend.pyi`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
