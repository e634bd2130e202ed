//! The `cmde` command.

mod builtin;
mod commands;
mod library;
mod names;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cmde_batch::job::faults::GRAMMAR;
use cmde_client::outcome::{self, Outcome};
use cmde_client::{OneJob, signals, srun, token};
use cmde_protocol::job::exit_status;
use commands::{
    allocate, backup, cc, chaos, components, control, doctor, drain, fetch, history, image, local,
    logs, manual, members, report, rerun, run, status, step, submit, tasks, trial,
};

/// Runs unmodified MPI programs on machines that may vanish
#[derive(Parser)]
#[command(name = "cmde", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Building every command's options would slow down each one's start.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run Laplace on four ranks, kill parts of it, and check the result
    Demo,
    /// Try what this machine can do, with a real dump and restore
    Doctor(doctor::Arguments),
    /// Run an MPI program, like mpiexec
    #[command(after_help = GRAMMAR)]
    Run(Box<run::Arguments>),
    /// Run a program with no fault and then with faults, and compare the results
    ///
    /// Unless faults are given, each run loses a rank, an executor and a channel memory
    #[command(after_help = GRAMMAR)]
    Trial(Box<cmde_trial::Arguments>),
    /// Compile and link C, like mpicc
    #[command(disable_help_flag = true)]
    Cc(cc::Arguments),
    /// Compile and link C++, like mpicxx
    #[command(name = "c++", disable_help_flag = true)]
    Cxx(cc::Arguments),
    /// Keep a cluster on this machine
    #[command(subcommand)]
    Local(local::Command),
    /// Queue a job file, a batch script or a program, and print the job's id
    Submit(Box<cmde_batch::Arguments>),
    /// Wait for a job, and exit as it did
    Wait(OneJob),
    /// Print a job's standard output and error
    Logs(logs::Arguments),
    /// Show the cluster and its jobs
    Status(status::Arguments),
    /// Print the address of the dispatcher's live page
    Page(commands::page::Arguments),
    /// Write a job's timeline as HTML or SVG, or its faults as a scenario
    Report(report::Arguments),
    /// Inject faults into a running job or cluster
    #[command(after_help = GRAMMAR)]
    Chaos(chaos::Arguments),
    /// Show what jobs have used, and what is needed to repeat them
    History(history::Arguments),
    /// List an array's tasks by their state
    Tasks(tasks::Arguments),
    /// Queue again a job or those of its tasks that have not completed, and print the new id
    Rerun(rerun::Arguments),
    /// Bring a job's outputs here, as they are now
    Fetch(fetch::Arguments),
    /// Drop the output and files that the cluster keeps of a job that has ended
    Purge(OneJob),
    /// End a job, or send it a signal
    Cancel(control::Cancel),
    /// Save a job and free its slots
    Suspend(OneJob),
    /// Queue a suspended job, to go on from where it was
    Resume(OneJob),
    /// List, inspect and export process images
    #[command(subcommand)]
    Image(image::Command),
    /// Have a component hand over its ranks, channels or images, and end
    Drain(drain::Arguments),
    /// Print a token with which another machine or a user can join
    Invite(members::Invite),
    /// Join a cluster as a user, and use it from now on
    Login(members::Login),
    /// List the cluster's tokens, and the keys that have joined with them
    Members(members::Members),
    /// Withdraw a token, or shut a member out
    Revoke(members::Revoke),
    /// Run executors as batch jobs of Slurm or PBS, for as long as work waits
    Allocate(allocate::Arguments),
    /// Copy a dispatcher's state to a file, while it runs
    Backup(backup::Arguments),
    /// Make a dispatcher's state from such a file
    Restore(backup::Arguments),
    /// Print the script that completes cmde's commands in a shell
    Completions(manual::Completions),
    /// Print the man page, or write one for each command
    Man(manual::Man),
    /// Run the component that queues jobs and decides on recovery
    Dispatcher(components::Dispatcher),
    /// Run a component that logs messages
    ChannelMemory(components::Server),
    /// Run a component that stores process images
    CheckpointServer(components::CheckpointServer),
    /// Run a component that hosts ranks
    Executor(Box<cmde_component::executor::Arguments>),
    #[command(name = cmde_executor::BUILTIN_COMMAND, hide = true)]
    Builtin(cmde_workloads::Workload),
}

fn main() -> ExitCode {
    ExitCode::from(carry_out().unwrap_or_else(outcome::report) as u8)
}

fn carry_out() -> Outcome {
    let words = Vec::from_iter(std::env::args_os());
    if let Some(outcome) = names::run_as_slurm(&words) {
        return outcome;
    }
    let (mut words, tasking) = names::in_own_words(words)?;
    match parse(&mut words).command {
        Command::Demo => block_on(async { cmde_trial::demo::run(signals::interruption()?).await }),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Image(command) => block_on(image::run(command)),
        Command::Run(mut arguments) => {
            arguments.job.tasking = tasking;
            match srun::is_in_a_script() {
                true if arguments.kept.state.is_some() => Err(outcome::usage(
                    "--state is not for a step of a script, whose cluster keeps it already: drop it",
                )),
                true => step::run(arguments.job, arguments.pipe),
                false => block_on(run::run(*arguments)),
            }
        }
        Command::Trial(arguments) => block_on(trial::run(*arguments)),
        Command::Cc(arguments) => cc::run(cc::C, arguments),
        Command::Cxx(arguments) => cc::run(cc::CXX, arguments),
        Command::Local(command) => block_on(local::run(command)),
        Command::Submit(arguments) => block_on(submit::run(*arguments, words.split_off(2))),
        Command::Wait(arguments) => block_on(control::wait(arguments)),
        Command::Logs(arguments) => block_on(logs::run(arguments)),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Page(arguments) => commands::page::run(arguments),
        Command::Report(arguments) => block_on(report::run(arguments)),
        Command::Chaos(arguments) => block_on(chaos::run(arguments)),
        Command::History(arguments) => block_on(history::run(arguments)),
        Command::Tasks(arguments) => block_on(tasks::run(arguments)),
        Command::Rerun(arguments) => block_on(rerun::run(arguments)),
        Command::Fetch(arguments) => block_on(fetch::run(arguments)),
        Command::Purge(arguments) => block_on(control::purge(arguments)),
        Command::Cancel(arguments) => block_on(control::cancel(arguments)),
        Command::Suspend(arguments) => block_on(control::suspend(arguments)),
        Command::Resume(arguments) => block_on(control::resume(arguments)),
        Command::Drain(arguments) => block_on(drain::run(arguments)),
        Command::Invite(arguments) => block_on(members::invite(arguments)),
        Command::Login(arguments) => block_on(members::login(arguments)),
        Command::Members(arguments) => block_on(members::list(arguments)),
        Command::Revoke(arguments) => block_on(members::revoke(arguments)),
        Command::Allocate(arguments) => block_on(allocate::run(arguments)),
        Command::Backup(arguments) => backup::back_up(arguments),
        Command::Restore(arguments) => backup::restore(arguments),
        Command::Completions(arguments) => manual::completions(arguments, Cli::command()),
        Command::Man(arguments) => manual::man(arguments, Cli::command()),
        Command::Dispatcher(arguments) => block_on(components::dispatcher(arguments)),
        Command::ChannelMemory(arguments) => block_on(components::channel_memory(arguments)),
        Command::CheckpointServer(arguments) => block_on(components::checkpoint_server(arguments)),
        Command::Executor(arguments) => {
            block_on(cmde_component::executor::run(*arguments, library::unpack))
        }
        Command::Builtin(workload) => workload.run().map(|()| 0),
    }
}

/// One thread is faster here than several, since each event takes less time than a hand-over.
fn block_on(command: impl Future<Output = Outcome> + 'static) -> Outcome {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build_local(Default::default())?;
    // The command runs as a task, since each waking of the outermost future costs a system call.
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

/// Takes mpiexec's `-np` for `-n`. If it is ours and not the program's, it fails as `-n p` first.
fn parse(words: &mut [OsString]) -> Cli {
    Cli::try_parse_from(&*words).unwrap_or_else(|_| {
        if let Some(flag) = words.iter_mut().find(|word| *word == "-np") {
            *flag = "-n".into();
        }
        Cli::try_parse_from(&*words).unwrap_or_else(|error| {
            // A token in the wrong place must not get into a log.
            let text = error.to_string();
            let mut texts = words.iter().filter_map(|word| word.to_str());
            let token = texts.find(|word| token::is_like_one(word) && text.contains(word));
            let Some(token) = token else { error.exit() };
            eprint!("{}", text.replace(token, "TOKEN"));
            std::process::exit(exit_status::USAGE)
        })
    })
}
