"""When two ways of writing a patient id mean one patient."""

import re
import unicodedata


def patient_key(written: str) -> str:
    """Return a key that is equal for all spellings of the patient id `written`.

    `007`, `7` and `7.0` share a key, and so do `P-07` and `p7`, because spreadsheets and people make just these
    changes.
    """
    text = unicodedata.normalize("NFKC", written).casefold().strip()
    if thousands := re.fullmatch(r"([1-9]\d{0,2}(?:[,.' ]\d{3})+)(?:[.,]0{1,2})?", text):
        return re.sub(r"\D", "", thousands[1])
    text = re.sub(r"(?<=\d)[.,]0+$", "", text)
    parts = re.findall(r"\d+|[^\W\d_]+", text)
    return "-".join(part.lstrip("0") or "0" for part in parts) or text
