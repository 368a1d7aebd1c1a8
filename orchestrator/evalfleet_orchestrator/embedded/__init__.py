"""`Eval.run()`, which runs trials in the caller's process."""
