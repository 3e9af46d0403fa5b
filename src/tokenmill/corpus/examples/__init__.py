"""Chats, pairs and labelled texts, from any common form to the canonical one."""
