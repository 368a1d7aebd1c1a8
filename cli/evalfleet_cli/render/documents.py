"""The JSON that commands print."""

from evalfleet._inert import document as document
from evalfleet._public import public as public
