"""Who may do what: join files, permissions, and a broker that enforces them. No torch."""
