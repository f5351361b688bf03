"""`models`, `promote` and `rollback`: which version of a model is live, and why."""
