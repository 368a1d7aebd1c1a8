"""A share of the same cases on Inspect AI, with its own client and its defaults. Prints how many scored 1."""

import sys

from asking import prompts
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact

cases, share, shares = map(int, sys.argv[1:])
task = Task(dataset=[Sample(prompt, target="ok") for prompt in prompts(cases)[share::shares]], scorer=exact())
options = {"model_args": {"responses_api": False}, "log_dir": f"logs-{share}", "display": "none"}
(log,) = eval(task, model="openai/gpt-4o-mini", **options)
print(
    round(log.results.scores[0].metrics["mean"].value * log.results.completed_samples) if log.results else 0
)
