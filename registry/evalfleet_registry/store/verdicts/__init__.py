"""Giving each completed experiment its verdict, and choosing baselines."""
