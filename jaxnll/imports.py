"""A user's code, named by an import path such as "my_networks:create_network"."""

import inspect
import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxnll.checks import format_unknown_name
from jaxnll.compilation import set_export_cache_directory


def is_import_path(text: str | None) -> bool:
    """Whether `text` has the form "module:name". Either part may have dots."""
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", text or ""))


@contextmanager
def report_user_errors(description: str) -> Iterator[None]:
    """Convert any error in a user's code to a `ValueError` that says where it was raised."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_internal = frame.filename.startswith(("<", str(Path(__file__).parent)))
        location = "" if is_internal else f" ({frame.filename}, line {frame.lineno})"
        message = f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"
        raise ValueError(f"{description} raised {message}{location}") from None


def import_object(path: str) -> Any:
    """The object that `path` names. This disables the export cache for the rest of the process."""
    if not is_import_path(path):
        raise ValueError(f'{path!r} is not an import path, expected the form "module:name".')
    # The cache's key covers only this package's source.
    set_export_cache_directory(None)
    module_name, _, attributes = path.partition(":")
    with report_user_errors(f"Importing {path!r}"):
        value = module = import_module(module_name)
    for name in attributes.split("."):
        if not hasattr(value, name):
            names = [other for other in dir(value) if not other.startswith("_")]
            source = getattr(module, "__file__", module_name)
            raise ValueError(f"In {source}: {format_unknown_name('name', name, names)}")
        value = getattr(value, name)
    return value


def get_signature(function: Any) -> inspect.Signature:
    """For a class, that of `__init__`, which a metaclass such as NNX's would hide."""
    is_class = inspect.isclass(function) and inspect.isfunction(function.__init__)
    return inspect.signature(partial(function.__init__, None) if is_class else function)


def check_signature(path: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Raise a `ValueError` unless `function`, imported from `path`, accepts these arguments."""
    if not callable(function):
        raise ValueError(f"{path!r} is of type {type(function).__name__}, expected a function.")
    signature = get_signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"{path!r} takes ({', '.join(signature.parameters)}), and cannot be called with "
            f"{len(args)} positional argument(s) and the keywords {list(kwargs)}: {error}."
        ) from None
