"""Recording model exchanges as they pass, and answering a request from a recording."""
