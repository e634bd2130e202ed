//! An executor is a member of the cluster while its machine's owner allows, and comes back
//! as a new one each time.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use cmde_allocation::offer::{Offer, host_cores, host_memory_bytes};
use cmde_allocation::preemption::{self, Cloud};
use cmde_batch::job::program;
use cmde_client::outcome::{Outcome, usage};
use cmde_protocol::cpu::Features;
use cmde_protocol::duration::milliseconds;
use cmde_protocol::limits::RANKS;
use cmde_protocol::{Role, Transport};
use cmde_transport::{Enrolment, Member, PathListener};
use nix::sys::signal::{SigSet, Signal};

use crate::joining::{Joining, Way};
use crate::listening::Listening;
use crate::owner::{self, Lending, Times};
use crate::tenure::Common;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    joining: Joining,
    #[command(flatten)]
    listening: Listening,
    /// Take calls for direct paths on any port, as an executor that needs no token does
    #[arg(long, conflicts_with_all = ["listen", "no_direct_paths", "bandwidth"])]
    take_calls: bool,
    /// Send all messages to other executors through the channel memories
    #[arg(long, conflicts_with = "listen")]
    no_direct_paths: bool,
    /// How many cores it gives to ranks [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: Option<u32>,
    #[command(flatten)]
    offer: Offer,
    /// Whether ranks get namespaces of their own, in which their ids and clocks carry over a restore
    #[arg(long, value_enum, env = "CMDE_NAMESPACES", default_value_t = Namespaces::Auto)]
    namespaces: Namespaces,
    /// Offer ranks no more of the processor than this, such as x86-64-v3
    #[arg(long, value_name = "LEVEL")]
    cpu_level: Option<Features>,
    /// Hand over and end after this long, as before the end of an allocation
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    leave_after: Option<u64>,
    /// Hand over and end when this cloud gives notice that it takes the machine back
    #[arg(long, value_enum, value_name = "CLOUD")]
    preemption_notice: Option<Cloud>,
    /// End when it has had no work for this long
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    leave_when_idle: Option<u64>,
    #[command(flatten, next_help_heading = "For the machine's owner")]
    lending: Lending,
    #[command(flatten, next_help_heading = "For the machine's owner")]
    times: Times,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Namespaces {
    /// If this host allows it
    Auto,
    Off,
}

async fn listen(
    enrolment: &Enrolment,
    listening: &Listening,
) -> Result<PathListener, cmde_transport::Error> {
    let address = Member::address(enrolment, listening.listen, listening.advertise.clone()).await?;
    if listening.listen.is_some() && address.transport == Transport::Quic {
        tracing::warn!(
            "--listen has no use: the cluster's transport is QUIC, which has no direct paths"
        );
    }
    enrolment.network.listen_for_paths(address)
}

/// `unpack_library` gives the directory that has libmp.
pub async fn run(
    arguments: Arguments,
    unpack_library: impl FnOnce() -> anyhow::Result<PathBuf>,
) -> Outcome {
    let Arguments { common, joining, listening, offer, lending, times, leave_after, .. } =
        arguments;
    listening.check()?;
    if listening.listen.is_some() && lending.bandwidth.is_some() {
        return Err(usage(
            "--listen is for direct paths, which --bandwidth could not limit: leave one of them out",
        ));
    }
    // SIGCHLD comes at each stop of a traced rank, and would wake the event loop for nothing.
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let tenure = common.begin(Role::Executor)?;
    let (mut stop, terminate) = (std::pin::pin!(tenure.stop()?), tenure.notice()?);
    let mut ending = std::pin::pin!(async {
        tokio::select! {
            () = terminate => {}
            () = preemption::notice(arguments.preemption_notice, |words| tracing::warn!("{words}")) => {
                tracing::info!("the cloud is about to take this machine back");
            }
            () = tokio::time::sleep(leave_after.map_or(Duration::MAX, Duration::from_millis)) => {}
        }
    });
    let way = joining.way(&tenure.state, Role::Executor)?;
    let has_namespaces = arguments.namespaces == Namespaces::Auto
        && cmde_snapshot::Setting::try_namespaces().is_ok();
    let secrets =
        Vec::from_iter([tenure.state.clone()].into_iter().chain(joining.join_file.clone()));
    let has_joined = !matches!(way, Way::Founder(_));
    let loan = lending.loan(has_joined, has_namespaces, &secrets)?;
    if loan.is_some() && offer.gpus() > 0 {
        return Err(usage(
            "a confined job can open no GPU: drop it from --gres, or give --unconfined",
        ));
    }
    let slots = arguments.slots.unwrap_or_else(host_cores);
    if loan.is_some() {
        owner::keep_to_cores(slots)?;
    }
    let config = cmde_executor::Config {
        slots,
        memory_bytes: offer.memory.unwrap_or_else(host_memory_bytes),
        devices: offer.devices(),
        labels: offer.labels,
        state_directory: tenure.state.clone(),
        library_directory: unpack_library()?,
        is_durable: tenure.is_durable,
        has_namespaces,
        cpu: Features::of_this_host() & arguments.cpu_level.unwrap_or(Features::ALL),
        most_bytes: [offer.memory.filter(|_| loan.is_some()), lending.disk],
        has_direct_paths: !arguments.no_direct_paths && lending.bandwidth.is_none(),
        // Landlock lets nothing be mounted.
        apptainer: program::on_path("apptainer".as_ref()).filter(|_| loan.is_none()),
        loan,
        patience: arguments.leave_when_idle.map(Duration::from_millis),
    };
    let mut watch = times.watch()?;
    let membership = tokio::select! {
        () = &mut stop => return Ok(0),
        () = &mut ending => return Ok(0),
        membership = joining.enter(way, &tenure.state, Role::Executor) => membership?,
    };
    loop {
        tokio::select! {
            () = &mut stop => return Ok(0),
            () = &mut ending => return Ok(0),
            () = watch.until_free() => {}
        }
        let ((enrolment, give_notice), comes_back) =
            (membership.enrolment(lending.bandwidth), Cell::new(false));
        let listener = match (
            listening.listen,
            config.has_direct_paths && (!has_joined || arguments.take_calls),
        ) {
            (None, false) => None,
            (Some(_), _) => Some(listen(&enrolment, &listening).await.context("cannot listen")?),
            (None, true) => listen(&enrolment, &listening)
                .await
                .inspect_err(|error| tracing::warn!("taking no calls for direct paths: {error}"))
                .ok(),
        };
        let notice = async {
            comes_back.set(tokio::select! {
                () = &mut ending => false,
                () = watch.until_wanted() => true,
            });
            let _ = give_notice.send(membership.drain_deadline);
            if comes_back.get() {
                (&mut ending).await;
                comes_back.set(false);
            }
            std::future::pending().await
        };
        let has_stopped = Cell::new(false);
        let stopping = async {
            (&mut stop).await;
            has_stopped.set(true)
        };
        tokio::select! {
            () = cmde_executor::serve(enrolment, config.clone(), listener, stopping) => {}
            () = cmde_transport::seldom(notice) => {}
        }
        membership.outcome()?;
        if has_stopped.get() || !comes_back.get() {
            return Ok(0);
        }
    }
}
