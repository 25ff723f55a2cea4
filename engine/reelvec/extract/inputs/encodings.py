"""One --encoding serves several files, and may fit only some."""

import codecs
import re
from pathlib import Path

# Not all that decodes is UTF-8: 图片 in GBK gives two letters from between these ranges.
_TELLING = re.compile("[\xa0-\xff\u0800-\uffff]")


def check_encoding(path: Path, encoding: str) -> None:
    """Refuse UTF-8 under another name, since GBK would often read it, as other characters."""
    if codecs.lookup(encoding).name.startswith("utf-8") or not path.is_file():
        return
    with path.open("rb") as file:
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(file.read(1 << 20))
        except UnicodeDecodeError:
            return
    if _TELLING.search(text):
        raise ValueError(f"it is UTF-8 and not {encoding}; save all your files in one encoding")
