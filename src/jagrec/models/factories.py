"""Find a model's factory by its name, and name a factory."""

import os
import pkgutil
import sys

from jagrec.models.config import MODELS
from jagrec.models.features import Factory
from jagrec.support.errors import InputError


def import_factory(name: str) -> Factory:
    """Import a built-in model's factory, or "package.module:factory".

    This runs the module's code, so `name` has to come from the user, and never from a folder.
    """
    if name in MODELS:
        return pkgutil.resolve_name(MODELS[name].factory)
    if os.getcwd() not in sys.path:  # Last, so that no file there hides an installed package.
        sys.path.append(os.getcwd())
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"the model {name} cannot be imported: {error}. Give package.module:factory, for a "
            "module that is installed or in the current folder."
        ) from error
    if not callable(factory):
        raise InputError(f"{name} is a {type(factory).__name__}, and not a function or a class.")
    return factory


def name_of(factory: Factory) -> str:
    """Return "module:function", for the run's settings and for messages."""
    named = factory if hasattr(factory, "__qualname__") else getattr(factory, "func", type(factory))
    return f"{named.__module__}:{named.__qualname__}"
