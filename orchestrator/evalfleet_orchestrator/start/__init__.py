"""Loading an eval and submitting its experiment."""
