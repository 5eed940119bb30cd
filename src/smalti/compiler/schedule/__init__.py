"""Optional rewrites for speed. `smalti.schedule.SWITCHES` names them."""
