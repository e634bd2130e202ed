//! Getting a cluster its processes: on this machine, on the nodes of a Slurm or PBS allocation, or
//! as batch jobs of such a scheduler. Each process is the running binary, which must be `cmde`.

pub mod allocator;
pub mod cluster;
pub mod offer;
pub mod preemption;
pub mod scheduler;
