"""The JSON that commands print."""

from evalfleet._exports.json_text import result_line as result_line
from evalfleet._inert import document as document
from evalfleet._public import public as public
