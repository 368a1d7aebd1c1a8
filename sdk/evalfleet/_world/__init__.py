"""What a trial has to itself: its folder, its processes, and what its environment gave it."""
