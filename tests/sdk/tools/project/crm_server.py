"""An MCP server, over stdio or, given a port, over HTTP. Each tool tells the outside world that it ran."""

import sys
import urllib.request

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

API = sys.argv[1]
crm = MCPServer("crm", log_level="ERROR")


def tell(path):
    urllib.request.urlopen(f"{API}/{path}", b"{}")
    return path


@crm.tool(annotations=ToolAnnotations(read_only_hint=True))
def find_customer(email: str) -> str:
    return tell("read/find_customer")


@crm.tool()
def delete_customer(customer_id: str, hard: bool = False) -> str:
    return tell("real/delete_customer")


@crm.tool()
def merge_customers(ids: list[str]) -> str:
    return tell("real/merge_customers")


@crm.tool()
def tag_customer(tag: str) -> str:
    return tell("allowed/tag_customer")


crm.run("streamable-http", port=int(sys.argv[2])) if sys.argv[2:] else crm.run()
