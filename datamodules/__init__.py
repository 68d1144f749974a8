"""Finding and decoding image files, splitting them by patient, and loading them in batches."""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use, because torch and Lightning take seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
