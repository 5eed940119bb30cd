"""`smalti bench`: the example programs beside their peers, checked first and then timed side by side."""
