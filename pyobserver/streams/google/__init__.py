"""The two formats of Gemini."""
