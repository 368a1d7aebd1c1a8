"""The HTTP edge of the registry protocol, which outside clients such as the `atlanai` SDK speak."""
