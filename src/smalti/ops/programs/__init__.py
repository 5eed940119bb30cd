"""The tile programs behind smalti.ops. Each takes plain constants, and leaves counts and lengths dynamic."""
