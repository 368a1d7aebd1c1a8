"""A suite: a group of experiments with one verdict, and the leaderboard of its arms."""
