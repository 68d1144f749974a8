"""Reading YAML that a person wrote."""

import re
from pathlib import Path
from typing import Any

import yaml

from chestlab.errors import ChestlabError
from chestlab.text import read_text

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1_000_000, 50, 100_000


class _Loader(yaml.SafeLoader):
    """PyYAML would let the second of two equal keys win silently, and read the class `no` as False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_word(self, node: yaml.ScalarNode) -> bool | str:
        """Read only `true` and `false` as booleans, so that `yes`, `no`, `on` and `off` stay text."""
        word: str = node.value
        return {"true": True, "false": False}.get(word.lower(), word)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep 010 and 1:30 as text, which YAML 1.1 reads as 8 and 90. An integer setting still reads 010 as 10."""
        is_text = ":" in node.value or (node.value.startswith("0") and node.value != "0")
        return node.value if is_text else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_word)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
# YAML 1.1 reads 1e-3 as text because it has no decimal point, and a user's class would then get a string.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+[eE][-+]\d+$"), list("-+0123456789"))


def read_yaml(path: Path) -> Any:
    """Return the content of the YAML file at `path`.

    Raises:
        ChestlabError: If the file is too large, is not text, or is refused by `parse_yaml`.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ChestlabError(f"{path} is larger than {MAX_BYTES // 10**6} MB, which is the limit for a YAML file.")
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Return the content of the YAML `text`. `origin` names its file or option in messages.

    Raises:
        ChestlabError: If it is not valid YAML, repeats a key, is nested too deeply or holds too many values.
    """
    try:
        return _within_limits(yaml.load(text, _Loader), origin)
    except RecursionError:
        raise ChestlabError(f"{origin} is nested more than {MAX_DEPTH} deep, which is the limit.") from None
    except ChestlabError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise ChestlabError(f"{origin}{line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ChestlabError(f"{origin} is not valid YAML: {error}") from error


def _within_limits(document: Any, origin: str) -> Any:
    """Limit the depth and the number of values, because YAML aliases can make a short file endless or huge."""
    level, values = [document], 0
    for _ in range(MAX_DEPTH + 1):
        nested = [
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list | tuple)
        ]
        if not nested:
            return document
        values += sum(map(len, nested))
        if values > MAX_VALUES:
            raise ChestlabError(f"{origin} holds more than {MAX_VALUES:,} values, which is the limit.")
        level = [item for one in nested for item in one]
    raise ChestlabError(f"{origin} refers to itself, or is nested more than {MAX_DEPTH} deep, which is the limit.")
