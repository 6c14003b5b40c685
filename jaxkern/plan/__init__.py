"""Problems, targets, arenas and tile orders: frozen dataclasses and pure functions of static shapes."""
