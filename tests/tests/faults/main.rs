//! Hard conditions: each fault of `soft0`, sweeps that strike every step of a scenario in every crate with each
//! in turn, and too few cores.

mod crowded;
mod peer;
mod rdmo;
mod residue;
mod stage;
mod sweep;
mod switches;
mod tasks;
mod verbs;
mod xio;
