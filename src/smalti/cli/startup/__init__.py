"""`smalti check` puts this folder on PYTHONPATH, so that child processes see the simulated GPU too."""
