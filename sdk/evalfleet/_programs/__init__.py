"""Running a program in any language, as an agent or for a scorer, in a sandbox."""
