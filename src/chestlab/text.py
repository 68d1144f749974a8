"""Reading a text file whose encoding is not known."""

from pathlib import Path

import chardet

from chestlab.errors import ChestlabError


def read_text(path: Path) -> str:
    """Return the text of the file at `path`, detecting its encoding.

    Raises:
        ChestlabError: If the file is binary, or is not valid in the detected encoding.
    """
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
