//! One module for each command.

pub mod cancel;
pub mod cc;
pub mod components;
pub mod demo;
pub mod doctor;
pub mod drain;
pub mod image;
pub mod local;
pub mod logs;
pub mod mpiexec;
pub mod resume;
pub mod run;
pub mod status;
pub mod submit;
pub mod suspend;
pub mod wait;
