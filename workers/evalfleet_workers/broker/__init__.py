"""All of a worker's Celery code."""
