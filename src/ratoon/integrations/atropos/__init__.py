"""Atropos: training on its environments, and offering a task as one."""
