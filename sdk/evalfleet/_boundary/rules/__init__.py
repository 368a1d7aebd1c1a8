"""What is known of requests and replies, as functions over plain values."""
