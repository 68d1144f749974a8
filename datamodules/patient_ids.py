"""When two ways of writing a patient id mean one patient."""

import re
import unicodedata


def patient_key(written: str) -> str:
    """Equal for `007`, `7` and `7.0`, and for `P-07` and `p7`: spreadsheets and people change just these things."""
    text = re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", written).casefold().strip())
    parts = re.findall(r"\d+|[^\W\d_]+", text)
    return "-".join(part.lstrip("0") or "0" for part in parts) or text
