"""One adapter for each agent framework, and for MCP. Each records a tool's calls, and lets a stub answer them."""
