"""The HTTP edge."""

from pydantic import BaseModel

# FastAPI defines a model for each part of an OpenAPI document, which few processes ever use.
_usual = BaseModel.model_config
BaseModel.model_config = {**_usual, "defer_build": True}
try:
    import fastapi  # noqa: F401
finally:
    BaseModel.model_config = _usual
