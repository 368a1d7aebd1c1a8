"""The gateway: the boundary's adapter for programs, which reach it as a proxy or by a provider's base URL."""
