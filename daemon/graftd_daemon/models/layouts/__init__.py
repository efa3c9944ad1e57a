"""How one framework's weights become another's. `plan` runs the conversions in order."""
