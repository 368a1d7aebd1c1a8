"""Fresh trials on pinned code, which confirm a drop or find its cause. These are pure functions."""
