"""The pages that compare two experiments, and two trials."""
