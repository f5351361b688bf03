"""A model behind OpenAI's routes: answering, routing and capturing calls."""
