"""Chat templates: from a row's messages to the model's text, and to the spans of it that the assistant writes."""
