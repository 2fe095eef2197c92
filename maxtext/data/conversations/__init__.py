"""Conversations: from the layouts that other tools write, through a template, to tokens."""
