"""The public functions. Each joins the settings and the parts of the subjects that it uses."""
