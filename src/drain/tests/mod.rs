//! The core under a pretend runner: `rules` by example, `simulation` at random.

mod fleet;
mod oracle;
mod revision;
mod rules;
mod simulation;
mod undo;
mod world;
