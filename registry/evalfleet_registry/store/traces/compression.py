"""Compressing the store's long texts."""

import zstandard

_LEVEL, _FAR_LEVEL = 2, 3
"""On a trace of the usual size, the lower takes two thirds of the time for as few bytes."""
_FAR_BYTES = 1 << 18
"""Past this, the level's own window and table miss repeats that lie far apart."""


def compress(text: str, known: str = "") -> bytes:
    """Compress a text, in which whatever the `known` one has too takes no room."""
    data = text.encode(errors="surrogatepass")
    reach = len(data) + len(known)
    bits = min(reach.bit_length(), 26)
    far = {"window_log": bits, "hash_log": min(bits - 1, 22)} if reach > _FAR_BYTES else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _FAR_LEVEL if far else _LEVEL, source_size=len(data), dict_size=len(known), write_checksum=True, **far
    )
    return zstandard.ZstdCompressor(dict_data=_dictionary(known), compression_params=parameters).compress(
        data
    )


def decompress(data: bytes, known: str = "") -> str:
    """Return the text. This raises ValueError if the data is damaged, or `known` is not what it was."""
    try:
        return zstandard.ZstdDecompressor(_dictionary(known)).decompress(data).decode(errors="surrogatepass")
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def _dictionary(known: str) -> zstandard.ZstdCompressionDict | None:
    if not known:
        return None
    return zstandard.ZstdCompressionDict(known.encode(errors="surrogatepass"), zstandard.DICT_TYPE_RAWCONTENT)
