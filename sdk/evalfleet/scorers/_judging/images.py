"""Taking the images out of what a judge is shown, so that they can be sent as images and not as base64 text."""

import base64
import re
from typing import Any

from evalfleet.scorers._reading.outputs import record_of
from evalfleet_core.base.values import MAX_DEPTH

_MAX_IMAGES = 50
_MAX_IMAGE_CHARS = 40_000_000
_DATA_URL = r"data:([\w.+-]+/[\w.+-]+)(?:;[\w=-]+)*?;base64,[A-Za-z0-9+/=]+"
_SIGNATURES = (
    (b"\x89PNG\r\n", "png"),
    (b"\xff\xd8\xff", "jpeg"),
    (b"GIF8", "gif"),
    (b"RIFF....WEBP", "webp"),
)
_IMAGE_PARTS = ("image", "image_url", "input_image", "image-url")


def without_images(value: Any, images: list[str], parents: tuple[int, ...] = ()) -> Any:
    """The value with `[image N]` in place of each image, whose URL is added to `images`."""
    if url := _image_url(value):
        return _set_aside(url, images)
    if isinstance(value, str):
        return re.sub(_DATA_URL, lambda match: _set_aside(match[0], images), value)
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return value
    parents = (*parents, id(value))
    if isinstance(value, list | tuple):
        return [without_images(item, images, parents) for item in value]
    if (record := record_of(value)) is None:
        return value
    count = len(images)
    fields = {key: without_images(item, images, parents) for key, item in record.items()}
    # A model without an image keeps its own way of being written, which may leave fields out.
    return fields if len(images) > count else value


def _set_aside(url: str, images: list[str]) -> str:
    if url.startswith("data:") and not url.startswith("data:image/"):
        raise ValueError(
            f"The judge is shown text and images, not {url[5:80].partition(';')[0]}. "
            "Leave the field that holds it out of `sees`."
        )
    images.append(url)
    if len(images) > _MAX_IMAGES or sum(map(len, images)) > _MAX_IMAGE_CHARS:
        raise ValueError(
            f"The trial is too large to judge: the limit is {_MAX_IMAGES} images, and "
            f"{_MAX_IMAGE_CHARS:,} bytes of them as base64."
        )
    return f"[image {len(images)}]"


def _image_url(value: Any) -> str | None:
    """The URL of a content part of any provider's or framework's, of an image file's bytes, or of a PIL image."""
    if hasattr(type(value), "_repr_png_") and hasattr(type(value), "getpixel"):
        value = value._repr_png_()
    if isinstance(value, bytes | bytearray):
        kind = next((kind for start, kind in _SIGNATURES if re.match(start, value, re.DOTALL)), None)
        return kind and f"data:image/{kind};base64,{base64.b64encode(value).decode()}"
    if isinstance(value, str):
        is_encoded = re.fullmatch(r"(?:iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{40,}={0,2}", value)
        head = _image_url(base64.b64decode(value[:16])) if is_encoded else None
        return head and f"{head.partition(',')[0]},{value}"
    if (part := record_of(value)) is None:
        return None
    inner = next(
        filter(None, map(part.get, ("image_url", "source", "inline_data", "inlineData", "input_audio"))), part
    )
    source = {"url": inner} if isinstance(inner, str) else record_of(inner) or {}
    is_image = (part.get("type") or part.get("kind")) in _IMAGE_PARTS
    if is_image and isinstance(url := source.get("url") or part.get("image"), str):
        return url if url.startswith(("data:", "http://", "https://")) else None
    media = source.get("media_type") or source.get("mime_type") or source.get("mimeType")
    media = "audio" if part.get("type") == "input_audio" else media
    data = source.get("data") or source.get("base64")
    is_part = is_image or inner is not part or part.get("type") in ("file", "audio")
    if is_part and isinstance(media, str) and isinstance(data, str) and not media.startswith("text/"):
        return f"data:{media};base64,{data}"
    return None
