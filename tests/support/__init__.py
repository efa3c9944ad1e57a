"""What tests share: real daemons, raw connections, terminals, the corpus and comparisons."""
