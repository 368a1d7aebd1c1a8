import scripted_model  # noqa: F401  Delete this line to use a real model.
from support_agent import answer

from evalfleet import Eval, scorers

refunds = Eval(
    "refunds",
    data=[{"id": "mug", "input": "Please refund A200", "expected": "queued"}],
    task=answer,
    scores=[scorers.answer_contains, scorers.tool_used("issue_refund")],
    stubs={"issue_refund": "queued", "close_ticket": "closed"},
)
