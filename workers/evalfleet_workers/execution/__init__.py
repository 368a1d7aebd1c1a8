"""Running one trial, in whichever process holds the eval: a runner, or the caller of `Eval.run()`."""
