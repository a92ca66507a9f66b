"""Pictures in dialogues: where they are kept, and what a model's processor makes of them."""
