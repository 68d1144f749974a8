"""Reading a file that a person saved, in whichever encoding."""

from pathlib import Path

import chardet

from chestlab.errors import ChestlabError


def read_text(path: Path) -> str:
    content = path.read_bytes()
    encoding = chardet.detect(content, max_bytes=len(content) or 1)["encoding"]
    if encoding is None:
        raise ChestlabError(f"{path} is not a text file. Save it as UTF-8.")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise ChestlabError(
            f"{path} is damaged text: byte {error.start} is not {encoding}. Save it as UTF-8."
        ) from error
