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
    """A class or function, and its arguments. A bare path stands for one without arguments."""

    class_path: str  # `package.module.Name` or `package.module:Name`
    init_args: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"class_path": value} if isinstance(value, str) else value

    def __str__(self) -> str:
        return self.class_path + json.dumps(self.init_args, sort_keys=True, default=str) * bool(self.init_args)

    def load(self) -> Any:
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
        """Each of `defaults` is passed only if the class has an argument of that name."""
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
        """Of the file that defines it, so that an edited class is not taken for the old one."""
        try:
            return file_hash(Path(inspect.getfile(self.load())))
        except (TypeError, OSError):  # compiled, or typed into a notebook
            return ""


def components_in(settings: Any) -> Iterator[Component]:
    """All that are named anywhere in dumped settings."""
    if isinstance(settings, dict) and "class_path" in settings:
        yield Component(**settings)
    for value in settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else []:
        yield from components_in(value)


@contextmanager
def reading_stored(file: object, trust: bool) -> Iterator[None]:
    """Meanwhile, unless `trust`, nothing that `file` names is imported or fetched."""
    token = _untrusted_file.set(None if trust else str(file))
    try:
        yield
    finally:
        _untrusted_file.reset(token)


def refuse_if_untrusted(need: str) -> None:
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
