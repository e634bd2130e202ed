//! The `cmde` command.

mod client;
mod cluster;
mod commands;
mod follow;
mod foreign;
mod job_options;
mod library;
mod outcome;
mod signals;
mod table;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use client::OneJob;
use cmde_protocol::job::exit_status;
use commands::{
    cancel, cc, components, demo, doctor, drain, image, local, logs, mpiexec, resume, run, status,
    submit, suspend, wait,
};
use outcome::{Failure, Outcome, say};

/// Runs unmodified MPI programs on machines that may vanish
#[derive(Parser)]
#[command(name = "cmde", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run Laplace on four ranks, kill parts of it, and check the result
    Demo,
    /// Try what this machine can do, with a real dump and restore
    Doctor(doctor::Arguments),
    /// Run an MPI program, like mpiexec
    Run(run::Arguments),
    /// Compile and link C, like mpicc
    #[command(disable_help_flag = true)]
    Cc(cc::Arguments),
    /// Compile and link C++, like mpicxx
    #[command(name = "c++", disable_help_flag = true)]
    Cxx(cc::Arguments),
    /// Keep a cluster on this machine
    #[command(subcommand)]
    Local(local::Command),
    /// Queue a job, and print its id
    Submit(submit::Arguments),
    /// Wait for a job, and exit as it did
    Wait(OneJob),
    /// Print a job's standard output and error
    Logs(logs::Arguments),
    /// Show the cluster and its jobs
    Status(status::Arguments),
    /// End a job
    Cancel(OneJob),
    /// Save a job and free its slots
    Suspend(OneJob),
    /// Queue a suspended job, to go on from where it was
    Resume(OneJob),
    /// List, inspect and export process images
    #[command(subcommand)]
    Image(image::Command),
    /// Have a component hand over its ranks, channels or images, and end
    Drain(drain::Arguments),
    /// Run the component that queues jobs and decides on recovery
    Dispatcher(components::Dispatcher),
    /// Run a component that logs messages
    ChannelMemory(components::Server),
    /// Run a component that stores process images
    CheckpointServer(components::Server),
    /// Run a component that hosts ranks
    Executor(components::Executor),
    #[command(name = cmde_executor::BUILTIN_COMMAND, hide = true)]
    Builtin(cmde_workloads::Workload),
}

fn main() -> ExitCode {
    let status = carry_out().unwrap_or_else(|error| {
        let failure = error.downcast_ref::<Failure>();
        if failure.is_none_or(|failure| !failure.message.is_empty()) {
            say(format_args!("{error:#}"));
        }
        failure.map_or(exit_status::GAVE_UP, |failure| failure.status)
    });
    ExitCode::from(status as u8)
}

fn carry_out() -> Outcome {
    let words = mpiexec::in_own_words(std::env::args_os().collect())?;
    match Cli::parse_from(with_short_ranks_flag(words)).command {
        Command::Demo => block_on(demo::run()),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Image(command) => block_on(image::run(command)),
        Command::Run(arguments) => block_on(run::run(arguments)),
        Command::Cc(arguments) => cc::run(cc::C, arguments),
        Command::Cxx(arguments) => cc::run(cc::CXX, arguments),
        Command::Local(command) => block_on(local::run(command)),
        Command::Submit(arguments) => block_on(submit::run(arguments)),
        Command::Wait(arguments) => block_on(wait::run(arguments)),
        Command::Logs(arguments) => block_on(logs::run(arguments)),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Cancel(arguments) => block_on(cancel::run(arguments)),
        Command::Suspend(arguments) => block_on(suspend::run(arguments)),
        Command::Resume(arguments) => block_on(resume::run(arguments)),
        Command::Drain(arguments) => block_on(drain::run(arguments)),
        Command::Dispatcher(arguments) => block_on(components::dispatcher(arguments)),
        Command::ChannelMemory(arguments) => block_on(components::channel_memory(arguments)),
        Command::CheckpointServer(arguments) => block_on(components::checkpoint_server(arguments)),
        Command::Executor(arguments) => block_on(components::executor(arguments)),
        Command::Builtin(workload) => workload.run().map(|()| 0).map_err(Into::into),
    }
}

/// One thread is faster here than several, since each event takes less time than a hand-over.
fn block_on(command: impl Future<Output = Outcome> + 'static) -> Outcome {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build_local(Default::default())?;
    // As a task, for each waking of the outermost future costs a system call.
    let task = runtime.spawn_local(async {
        // If the caller left SIGCHLD ignored, children's exit statuses would be thrown away.
        let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child())?;
        command.await
    });
    let outcome = runtime
        .block_on(task)
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
    // A write to a stalled terminal must not keep the process.
    runtime.shutdown_background();
    outcome
}

/// Turns mpiexec's `-np` into `-n`. The count is required, so the first such flag is ours and not
/// the program's.
fn with_short_ranks_flag(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_some_and(|command| command == "run" || command == "submit") {
        let names_ranks = |word: &&mut OsString| {
            ["-n", "--ranks"]
                .iter()
                .any(|flag| word.as_encoded_bytes().starts_with(flag.as_bytes()))
        };
        if let Some(flag) = words.iter_mut().find(names_ranks).filter(|flag| *flag == "-np") {
            *flag = "-n".into();
        }
    }
    words
}
