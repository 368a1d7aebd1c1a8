"""The ways in which providers enforce a quota. Each takes an amount at a time, or says how long to wait."""

from collections import deque


class Sliding:
    def __init__(self, per_s, window_s):
        self.per_s, self._window_s, self._taken, self._sum = per_s, window_s, deque(), 0

    def wait_s(self, now, amount):
        while self._taken and self._taken[0][0] <= now - self._window_s:
            self._sum -= self._taken.popleft()[1]
        if self._taken and self._sum + amount > self.per_s * self._window_s:
            return self._taken[0][0] + self._window_s - now
        self._taken.append((now, amount))
        self._sum += amount
        return 0


class Fixed:
    def __init__(self, per_s, window_s):
        self.per_s, self._window_s, self._ends_at, self._sum = per_s, window_s, 0, 0

    def wait_s(self, now, amount):
        if now >= self._ends_at:
            self._ends_at, self._sum = (now // self._window_s + 1) * self._window_s, 0
        if self._sum and self._sum + amount > self.per_s * self._window_s:
            return self._ends_at - now
        self._sum += amount
        return 0


class Bucket:
    def __init__(self, per_s, window_s):
        self.per_s, self._window_s, self._full_at = per_s, window_s, 0

    def wait_s(self, now, amount):
        full_at = max(self._full_at, now) + amount / self.per_s
        if self._full_at > now and full_at > now + self._window_s:
            return full_at - now - self._window_s
        self._full_at = full_at
        return 0
