//! `cmde local start`, `add` and `stop`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum, value_parser};
use cmde_allocation::cluster::configuration::Configuration;
use cmde_allocation::cluster::{Settings, Transport, local, lock};
use cmde_allocation::offer::Offer;
use cmde_client::outcome::{Outcome, print, say, usage};
use cmde_protocol::Role;
use cmde_protocol::duration::milliseconds;
use cmde_protocol::limits::RANKS;
use cmde_web::{Door, Place};

const MOST_OF_A_ROLE: i64 = 256;

#[derive(Subcommand)]
pub enum Command {
    /// Start a cluster, or whatever is missing from the one in DIR
    Start(Start),
    /// Add one component, and print its id
    Add {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        role: Addable,
        /// For an executor [default: as at the cluster's start]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
        slots: Option<u32>,
        #[command(flatten)]
        offer: Offer,
    },
    /// Save the running jobs, end every process of the cluster, and keep its state
    Stop {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// How long the jobs' savepoints may take; 0s takes none
        #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = "2m")]
        grace: u64,
    },
}

#[derive(Args)]
pub struct Start {
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// [default: 4, or with --listen 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    executors: Option<u32>,
    /// Cores that each executor gives to ranks [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: Option<u32>,
    #[command(flatten)]
    offer: Offer,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    channel_memories: Option<u32>,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    checkpoint_servers: Option<u32>,
    /// [default: unix]
    #[arg(long, value_enum)]
    transport: Option<Transport>,
    /// A component that is silent for this long is replaced; read when the dispatcher starts [default: 5s, or with --listen 15s; at least 50ms for each slot to a core]
    #[arg(long, value_name = "DURATION", value_parser = super::components::timeout)]
    timeout: Option<u64>,
    /// Let other machines join, at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// What other machines call, if that is a name or a forwarded port
    #[arg(long, value_name = "HOST:PORT", requires = "listen", value_parser = cmde_component::listening::host_and_port)]
    advertise: Option<String>,
    /// With --listen, take injected faults all the same
    #[arg(long, requires = "listen")]
    allow_chaos: bool,
    /// Where the live page and the metrics are served, or off [default: a port of 127.0.0.1]
    #[arg(long, value_name = "ADDR")]
    page: Option<Place>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Addable {
    Executor,
    ChannelMemory,
    CheckpointServer,
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::Start(arguments) => start(arguments).await?,
        Command::Add { directory, role, slots, offer } => {
            let role = match role {
                Addable::Executor => Role::Executor,
                Addable::ChannelMemory => Role::ChannelMemory,
                Addable::CheckpointServer => Role::CheckpointServer,
            };
            print(local::add(&directory, role, slots, offer).await?)?;
        }
        Command::Stop { directory, grace } => {
            local::stop(&directory, Duration::from_millis(grace)).await?
        }
    }
    Ok(0)
}

impl Start {
    /// Applies the options, and returns whether a running dispatcher would have to be restarted.
    fn amend(&self, settings: &mut Settings) -> Result<bool> {
        if self.transport.is_some_and(|transport| transport != settings.transport) {
            return Err(usage(
                "this cluster was made with another --transport: drop the option, or use another directory",
            ));
        }
        let before = settings.clone();
        if self.listen.is_some() {
            (settings.listen, settings.advertise, settings.allows_chaos) =
                (self.listen, self.advertise.clone(), self.allow_chaos);
        }
        settings.page = self.page.unwrap_or(settings.page);
        let has_changed = *settings != before;
        settings.timeout_ms = self.timeout.unwrap_or(settings.timeout_ms);
        Ok(has_changed)
    }
}

async fn start(arguments: Start) -> Result<()> {
    let Start { ref directory, slots, ref offer, transport, listen, .. } = arguments;
    cmde_component::listening::check_reachable(listen)?;
    lock::create_private_directory(directory)?;
    let _turn = local::take_turn(directory)?;
    let known = Configuration::load(directory)?;
    let is_new = known.is_none();
    // With --listen, local executors would run other people's jobs unconfined.
    let usual_executors = if listen.is_some() { 0 } else { 4 };
    let all_slots = arguments.executors.unwrap_or(usual_executors) * slots.unwrap_or(1);
    let fresh = Settings {
        transport: transport.unwrap_or(Transport::Unix),
        ..Settings::new(listen, all_slots.into())
    };
    let mut configuration = known.unwrap_or(Configuration::new(fresh));
    if arguments.amend(&mut configuration.settings)? && lock::is_held(directory) {
        return Err(usage(
            "the cluster runs with another --listen, --advertise, --allow-chaos or --page: `cmde local stop` it first",
        ));
    }
    let counts = [
        (Role::ChannelMemory, arguments.channel_memories, 2),
        (Role::CheckpointServer, arguments.checkpoint_servers, 2),
        (Role::Executor, arguments.executors, usual_executors),
    ];
    configuration.slots = slots.unwrap_or(configuration.slots);
    for (role, asked, default) in counts {
        for _ in configuration.count(role)..asked.unwrap_or(if is_new { default } else { 0 }) {
            configuration.add(role, configuration.slots, offer.clone());
        }
    }
    let cluster = configuration.cluster(directory)?;
    let executors = configuration.parts.iter_mut().filter(|part| part.role == Role::Executor);
    for part in executors.filter(|part| !cluster.runs(part)) {
        part.slots = slots.unwrap_or(part.slots);
        if *offer != Offer::default() {
            part.offer =
                if part.number == 1 { offer.clone().with_host_gpus() } else { offer.clone() };
        }
    }
    configuration.number_gpus();
    configuration.store(directory)?;
    local::start_missing(&cluster, &configuration.parts).await?;
    say(format_args!(
        "the cluster is ready: use it with --cluster {0}, or export CMDE_CLUSTER={0}",
        cluster.directory.display()
    ));
    if let Some(address) = Door::load(directory).ok().and_then(|door| door.address) {
        say(format_args!("its page is at http://{address}/, and `cmde page` adds the token"));
    }
    Ok(())
}
