"""Renders prompts, by a Jinja template or by code for the models that have no template."""
