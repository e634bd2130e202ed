//! A module for each command, or for a few that belong together.

pub mod allocate;
pub mod backup;
pub mod cc;
pub mod chaos;
pub mod components;
pub mod control;
pub mod doctor;
pub mod drain;
pub mod fetch;
pub mod history;
pub mod image;
pub mod kept_run;
pub mod local;
pub mod logs;
pub mod manual;
pub mod members;
pub mod page;
pub mod report;
pub mod rerun;
pub mod run;
pub mod status;
pub mod step;
pub mod submit;
pub mod tasks;
pub mod trial;
