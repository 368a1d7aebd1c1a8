"""Why the registry refuses a request. The HTTP edge turns each into a problem document."""


class Refusal(Exception):
    """A request is refused, with an HTTP status and a code that programs can test."""

    status, code = 400, "invalid_request"

    def __init__(self, detail: str, code: str | None = None) -> None:
        super().__init__(detail)
        self.code = code or self.code


class NotFound(Refusal):
    status, code = 404, "not_found"


class Conflict(Refusal):
    """The request does not fit the store's present state."""

    status, code = 409, "conflict"


class TooLarge(Refusal):
    status, code = 413, "payload_too_large"


class Invalid(Refusal):
    """A value in the request breaks a rule."""

    status, code = 422, "validation_failed"


class InvalidQuery(Refusal):
    """A filter, a sort or a page cannot be understood."""

    status, code = 400, "invalid_query"


class Forbidden(Refusal):
    status, code = 403, "forbidden"


class Stale(Refusal):
    """The thing has changed since the version that the request names."""

    status, code = 412, "precondition_failed"


class Unsupported(Refusal):
    """The body's type or encoding is not one that the route takes."""

    status, code = 415, "unsupported_content_type"
