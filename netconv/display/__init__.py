"""Results as text, Markdown and HTML, for the commands and for Python alike."""
