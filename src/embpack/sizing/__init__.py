"""Finds about the smallest budget that meets a limit on KL or on cosine."""

from embpack.sizing.search import Goal, GoalMissedError, Search, Trial

__all__ = ["Goal", "GoalMissedError", "Search", "Trial"]
