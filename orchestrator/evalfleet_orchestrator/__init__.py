"""The orchestrator: it starts experiments and keeps their due trials flowing to workers."""
