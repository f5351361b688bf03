"""From settings to the parts that commands share: a model, a task, a scorer, a store."""
