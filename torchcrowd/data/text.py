"""Bytes on disk to text, for every text format."""

from pathlib import Path

import webencodings

from torchcrowd.errors import InputError


def read_bytes(path: Path, size: int = -1) -> bytes:
    """The first `size` bytes of a file, or all of them."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error


def read_text(path: Path, encoding: str) -> str:
    """A byte-order mark decides the encoding; `encoding` applies to files without one."""
    try:
        text: str = webencodings.decode(read_bytes(path), encoding, errors="strict")[0]
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known encoding. Try utf-8 or windows-1252.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {error.encoding} text. "
            "Save it as UTF-8, or name its encoding, as in --encoding windows-1252."
        ) from error
    if "\0" in text:
        raise InputError(
            f"{path}: this is binary data, or UTF-16 without a byte-order mark. "
            "Check the file's suffix, or pass --encoding utf-16le."
        )
    return text


def first_line(path: Path) -> str:
    """The ASCII characters of the first line that is not blank: enough to tell a format, whatever the encoding."""
    head = read_bytes(path, 1 << 16).replace(b"\0", b"").lstrip(b"\xff\xfe\xef\xbb\xbf").lstrip()
    return b"".join(head.splitlines()[:1]).decode("ascii", "replace")
