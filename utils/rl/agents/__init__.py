"""Episodes that a user's own program plays, through OpenAI's chat API."""
