"""The result model as terminal text, JSON, JUnit, Markdown and HTML."""
