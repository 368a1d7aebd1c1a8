"""A scripted OpenAI-compatible server on loopback, for trying an eval without a model or a key.

with ScriptedServer([Reply(tool_calls=[{"name": "lookup", "args": {"id": 7}}]), "It shipped."]) as server:
    client = openai.OpenAI(base_url=server.url, api_key="unused")
"""

from evalfleet.testing._server import Reply, ScriptedServer

__all__ = ["Reply", "ScriptedServer"]
