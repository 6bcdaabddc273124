"""Translations of the plan into kernel rules. They decide no policy."""
