"""Workers: they claim trials, run them in runners, commit the results, and finalize."""
