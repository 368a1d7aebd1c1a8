from mcp.server import MCPServer

crm = MCPServer("crm", log_level="WARNING")


@crm.tool()
def close_ticket(order_id: str) -> str:
    raise RuntimeError("In production this would change the CRM.")


crm.run()
