"""A model's layers on prefix trees."""
