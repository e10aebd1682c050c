"""What the manual's pages assume, and what their commands must bring about. Each module here registers its pages."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
