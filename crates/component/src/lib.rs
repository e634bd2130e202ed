//! What surrounds a component's own work: its directory and log, how it joins a cluster, and what a
//! machine's owner lends.

pub mod executor;
pub mod joining;
pub mod listening;
mod owner;
pub mod tenure;
