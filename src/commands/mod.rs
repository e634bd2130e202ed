//! One module for each command.

pub mod allocate;
pub mod backup;
pub mod cancel;
pub mod cc;
pub mod components;
pub mod demo;
pub mod doctor;
pub mod drain;
pub mod fetch;
pub mod history;
pub mod image;
pub mod local;
pub mod logs;
pub mod manual;
pub mod members;
pub mod mpiexec;
pub mod purge;
pub mod rerun;
pub mod resume;
pub mod run;
pub mod status;
pub mod step;
pub mod submit;
pub mod suspend;
pub mod tasks;
pub mod wait;
