//! What surrounds a component's own work: its directory and log, how it joins a cluster, and what a
//! machine's owner lends.

pub mod joining;
pub mod owner;
pub mod tenure;
