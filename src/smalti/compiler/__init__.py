"""From a traced program to source text: the passes, the layouts and chips that they know, and the printers."""
