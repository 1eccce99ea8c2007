defaults: [default_retfound_green]
