"""The HTTP side of a served model: OpenAI's protocol, its limits and the playground. Knows nothing of Ray."""
