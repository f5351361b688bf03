"""Libraries of environments: Reasoning Gym and verifiers."""
