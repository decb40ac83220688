"""Search and discovery in recordings: all that the commands do, short of writing files."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
