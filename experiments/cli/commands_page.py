"""Generating docs/reference/commands.md from the command line's parser, for `make reference`."""

import argparse

from chestlab.experiments.cli.parser import build_parser

_INTRODUCTION = """# Commands

`chestlab COMMAND --help` shows the same in the terminal, and [Settings](settings.md) lists the dotted options.
`make reference` writes this page.
"""


def commands_page() -> str:
    """Return a Markdown page with the arguments of every command."""
    # argparse has no public way to list a parser's arguments, and its own help wraps differently in each Python.
    (commands,) = (action.choices for action in build_parser()._actions if isinstance(action.choices, dict))
    return "\n".join([_INTRODUCTION, *(_section(name, parser) for name, parser in commands.items())])


def _section(name: str, parser: argparse.ArgumentParser) -> str:
    arguments = [action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS]
    usage = [_as_typed(action) for action in arguments if action.required or not action.option_strings]
    lines = [f"## {name}\n", f"{parser.description}\n", "```text", " ".join([parser.prog, *usage]), "```\n"]
    lines += [f"- `{_as_typed(action)}`: {_meaning(action)}" for action in arguments]
    if parser.epilog:
        lines.append(f"\n{parser.epilog}")
    return "\n".join([*lines, ""])


def _as_typed(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
    forms: dict[object, str] = {0: "", "?": f"[{value}]", "*": f"[{value} ...]", "+": f"{value} ..."}
    return " ".join([*action.option_strings, forms.get(action.nargs, value)]).strip()


def _meaning(action: argparse.Action) -> str:
    if action.help is None:
        raise ValueError(f"{_as_typed(action)} needs a help text.")
    return action.help % {"default": action.default}


if __name__ == "__main__":
    print(commands_page(), end="")
