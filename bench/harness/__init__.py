"""What the parts share: texts, models, peers, processes, clients and tables."""
