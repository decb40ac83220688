"""Learn from audio whose labels are disputed, scarce or absent."""

import lazy_loader

__version__ = "0.3.0"

# The names are listed in __init__.pyi and imported on first use, so that `--help` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
