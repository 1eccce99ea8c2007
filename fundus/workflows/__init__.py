"""One module for each command, whose function takes the command's typed config."""
