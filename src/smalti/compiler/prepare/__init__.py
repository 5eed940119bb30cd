"""From tile IR as traced to tile IR that the schedule can reason about: checked, in roles, and laid out."""
