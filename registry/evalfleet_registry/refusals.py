"""Why the registry refuses a request. The HTTP edge turns each into a problem document."""


class Refusal(Exception):
    status = 400
    code = "invalid_request"

    def __init__(self, detail: str, code: str | None = None) -> None:
        super().__init__(detail)
        self.code = code or self.code


class NotFound(Refusal):
    status = 404
    code = "not_found"


class Conflict(Refusal):
    status = 409
    code = "conflict"


class TooLarge(Refusal):
    status = 413
    code = "payload_too_large"


class Invalid(Refusal):
    status = 422
    code = "validation_failed"


class InvalidQuery(Refusal):
    code = "invalid_query"


class Forbidden(Refusal):
    status = 403
    code = "forbidden"


class Stale(Refusal):
    status = 412
    code = "precondition_failed"


class Unsupported(Refusal):
    status = 415
    code = "unsupported_content_type"
