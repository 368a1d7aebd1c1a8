"""The routes of the Atlan protocol, which outside harnesses such as the `atlanai` SDK speak."""
