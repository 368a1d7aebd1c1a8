import os

from evalfleet.testing import Reply, ScriptedServer

calls = [{"name": name, "args": {"order_id": "A200"}} for name in ("issue_refund", "close_ticket")]
model = ScriptedServer([Reply(tool_calls=calls), "Your refund is queued."])
os.environ.update(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
