"""Can a 135M-parameter model call a tool? docs/examples.md says how to serve it.

evalfleet run examples/local_model/library_eval.py --concurrency 1 --max-errors 100%
"""

from library_agent import agent

from evalfleet import Eval, scorers

library = Eval(
    "library",
    data="cases.jsonl",
    task=agent,
    scores=[scorers.tool_choice, scorers.tool_arguments, scorers.answer_contains],
    stubs={"renew_loan": lambda loan_id, days: f"Loan {loan_id} is renewed for {days} days."},
    config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_tokens": 40, "examples": 2},
    timeout_s=120,
)
