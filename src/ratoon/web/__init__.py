"""What every HTTP server shares: ports, guards, and answers in the shape of OpenAI's."""
