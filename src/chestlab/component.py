"""A user's own class, named as in LightningCLI, and the rule that a stored file runs one only if it is trusted."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import model_validator

from chestlab.errors import ChestlabError
from chestlab.settings import Settings
from chestlab.storage import file_hash

_untrusted_file: ContextVar[str | None] = ContextVar("untrusted_file", default=None)


class Component(Settings):
    """A class or function that is named in the settings, with its arguments.

    It is given as `{class_path: ..., init_args: {...}}`, or as the class path alone if there are no arguments.
    """

    class_path: str  # `package.module.Name` or `package.module:Name`
    init_args: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"class_path": value} if isinstance(value, str) else value

    def __str__(self) -> str:
        if not self.init_args:
            return self.class_path
        return self.class_path + json.dumps(self.init_args, sort_keys=True, default=str)

    def load(self) -> Any:
        """Import and return the class or function.

        Raises:
            ChestlabError: If it cannot be imported, or is named by a stored file that is not trusted.
        """
        refuse_if_untrusted(f"the class {self.class_path}")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # last, so that it cannot hide an installed package
        try:
            return pkgutil.resolve_name(self.class_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ChestlabError(
                f"{self.class_path} cannot be imported: {error}. "
                "Its module must be installed, on PYTHONPATH, or in the working directory."
            ) from error

    def build(self, *arguments: Any, must_be: type = object, **defaults: Any) -> Any:
        """Call the class or function with `init_args`, and return the result.

        Args:
            *arguments: Positional arguments for the call.
            must_be: The type that the result must have.
            **defaults: Keyword arguments that are passed only if the signature has them. `init_args` override them.

        Raises:
            ChestlabError: If it cannot be loaded, refuses its arguments, or returns another type.
        """
        kind = self.load()
        try:
            taken = {name: value for name, value in defaults.items() if name in inspect.signature(kind).parameters}
            built = kind(*arguments, **taken | _with_components_built(self.init_args))
        except (TypeError, ValueError) as error:
            raise ChestlabError(f"{self.class_path} cannot be built from its init_args: {error}") from error
        if not isinstance(built, must_be):
            raise ChestlabError(f"{self.class_path} must give a {must_be.__name__}, not a {type(built).__name__}.")
        return built

    def source_hash(self) -> str:
        """Return a hash of the file that defines the class, or an empty string if there is no such file.

        It keeps the results of an edited class from being mistaken for those of its earlier version.
        """
        try:
            return file_hash(Path(inspect.getfile(self.load())))
        except (TypeError, OSError):  # compiled, or typed into a notebook
            return ""


def components_in(settings: Any) -> Iterator[Component]:
    """Yield every component that is named at any depth of `settings`, which are plain dicts and lists."""
    if isinstance(settings, dict) and "class_path" in settings:
        yield Component(**settings)
    if isinstance(settings, dict):
        settings = list(settings.values())
    if isinstance(settings, list):
        for value in settings:
            yield from components_in(value)


@contextmanager
def reading_stored(file: object, trust: bool) -> Iterator[None]:
    """Refuse to import or fetch anything that the stored `file` names within this block, unless `trust` is set."""
    token = _untrusted_file.set(None if trust else str(file))
    try:
        yield
    finally:
        _untrusted_file.reset(token)


def refuse_if_untrusted(need: str) -> None:
    """Guard a step that runs outside code, such as an import. `need` names that code for the message.

    Raises:
        ChestlabError: If called within `reading_stored` for a file that is not trusted.
    """
    if file := _untrusted_file.get():
        raise ChestlabError(
            f"{file} needs {need}, so loading it would run code that it chooses. "
            "If you trust whoever made it, add --trust, or trust=True in Python."
        )


def _with_components_built(value: Any) -> Any:
    if isinstance(value, dict) and "class_path" in value:
        return Component(**value).build()
    if isinstance(value, dict):
        return {key: _with_components_built(item) for key, item in value.items()}
    return [_with_components_built(item) for item in value] if isinstance(value, list) else value
