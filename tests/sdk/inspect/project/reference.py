"""Run tasks with Inspect alone, and print what evalfleet is to agree with."""

import json
import sys

from inspect_ai import eval

target, options = sys.argv[1], json.loads(sys.argv[2])
found = {}
for log in eval(target, display="none", log_realtime=False, ctl_server=False, **options):
    assert log.status == "success", log.error
    found[log.eval.task] = {
        "scores": {
            f"{sample.id}#{sample.epoch}": {
                name: [own.value, own.explanation] for name, own in sample.scores.items()
            }
            for sample in log.samples
        },
        "tokens": {
            model.partition("/")[2]: [used.input_tokens, used.output_tokens]
            for model, used in log.stats.model_usage.items()
        },
        "metrics": [
            [own.name, own.reducer, name, metric.value]
            for own in log.results.scores
            for name, metric in own.metrics.items()
        ],
        "calls": {
            f"{sample.id}#{sample.epoch}": [
                [e.function, e.arguments] for e in sample.events if e.event == "tool"
            ]
            for sample in log.samples
        },
    }
print(json.dumps(found))
