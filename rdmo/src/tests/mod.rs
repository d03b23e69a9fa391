//! Tests of the three roles on `soft0`. They live inside the crate so that they can also speak the protocol
//! badly. A test named `defect_N_…` shows the right behaviour where DOCA's RDMO has its Nth known defect.

mod bounds;
mod commands;
mod failures;
mod impostors;
mod isolation;
mod model;
mod ordering;
mod processes;
mod stage;
mod vectors;
