"""Ray: rollout workers and further learners, on this machine or on a cluster."""
