"""Questions that the schedule and the lowering ask of tile IR. Nothing here changes a program."""
