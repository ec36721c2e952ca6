"""The two formats of OpenAI."""
