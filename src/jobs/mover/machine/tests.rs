//! Walks the mover through scripted outcomes.
