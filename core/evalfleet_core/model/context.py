"""The keys under which an experiment's config holds its context manifest."""

CONFIG_KEY = "context_manifest"
DIGEST_KEY = "context_manifest_digest"
