"""With this folder first on the module search path, `import tilelang` gives smalti, also in child processes."""
