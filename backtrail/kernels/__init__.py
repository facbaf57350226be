"""Fast paths. Each gives what the plain code gives, to within rounding, and is chosen by the data, never a timer."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["adam", "scan", "steps"])  # numba takes a while to import
