//! What a job asks of the cluster, and its place in the queue.

use clap::{Args, value_parser};
use cmde_protocol::conduct::Signal;
use cmde_protocol::devices::{self, Amount, GPU, Need};
use cmde_protocol::duration::milliseconds;
use cmde_protocol::job::Resources;
use cmde_protocol::job::Terms;
use cmde_protocol::limits::RANKS;
use nix::unistd::{User, getuid};

use super::spellings;

#[derive(Args)]
pub struct ResourceOptions {
    /// Cores for each rank, which is pinned to them and has OMP_NUM_THREADS set to match [default: 1]
    #[arg(short = 'c', long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
    pub cpus_per_task: Option<u32>,
    /// The limit on its run time, as 90s, 2h, or Slurm's MINUTES, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]
    #[arg(short = 't', long, value_name = "TIME", value_parser = spellings::time_limit)]
    pub time: Option<u64>,
    /// Send a signal so long before that limit; with B:, to a script's shell and not to its steps
    #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", value_parser = spellings::warning)]
    signal: Option<(Signal, u64)>,
    /// The time between SIGTERM and SIGKILL, when it is cancelled or reaches its limit [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    grace: Option<u64>,
    /// Countable resources for each node, such as gpu:2 or gpu:a100:1, with commas
    #[arg(long, value_name = "NAME[:TYPE][:N]", value_parser = amounts)]
    gres: Option<Amounts>,
    /// GPUs for the whole job
    #[arg(short = 'G', long, value_name = "[TYPE:]N", value_parser = gpus, overrides_with_all = ["gpus_per_node", "gpus_per_task"])]
    gpus: Option<Amount>,
    /// GPUs for each node
    #[arg(long, value_name = "[TYPE:]N", value_parser = gpus, overrides_with = "gpus_per_task")]
    gpus_per_node: Option<Amount>,
    /// GPUs for each rank
    #[arg(long, value_name = "[TYPE:]N", value_parser = gpus)]
    gpus_per_task: Option<Amount>,
    /// The limit on the memory of all its ranks together, or with nodes of each; a bare number is in MiB
    #[arg(long, alias = "memory", value_name = "SIZE", value_parser = spellings::memory, overrides_with = "mem_per_cpu")]
    pub mem: Option<u64>,
    /// The limit on memory, for each core
    #[arg(long, value_name = "SIZE", value_parser = spellings::memory)]
    pub mem_per_cpu: Option<u64>,
    /// Run on executors that have one of these labels, given with commas
    #[arg(short = 'p', long, value_name = "LABELS")]
    pub partition: Option<String>,
    /// Run on executors that have these labels, such as a&b or a|b
    #[arg(short = 'C', long, value_name = "LABELS", value_parser = constraint)]
    constraint: Option<String>,
    /// Whose fair share it uses [default: the user's name]
    #[arg(short = 'A', long, value_name = "NAME")]
    account: Option<String>,
    /// Of an account's jobs, the highest goes first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Lowers the priority by this
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    nice: i32,
}

#[derive(Clone)]
struct Amounts(Vec<Amount>);

fn amounts(text: &str) -> Result<Amounts, String> {
    let named = text.split(',').filter(|_| !text.is_empty() && !text.eq_ignore_ascii_case("none"));
    named.map(str::parse).collect::<Result<_, _>>().map(Amounts)
}

fn gpus(text: &str) -> Result<Amount, String> {
    format!("{GPU}:{text}").parse()
}

fn constraint(text: &str) -> Result<String, &'static str> {
    match text.contains(['[', '(', '*']) {
        true => Err(
            "brackets and counts are not understood: join labels with & and |, where | binds first",
        ),
        false => Ok(text.into()),
    }
}

pub fn user_name() -> String {
    let known = std::env::var("USER").ok().filter(|name| !name.is_empty());
    let known = known.or_else(|| Some(User::from_uid(getuid()).ok()??.name));
    known.unwrap_or_else(|| getuid().to_string())
}

impl ResourceOptions {
    pub fn account(&self) -> String {
        self.account.clone().unwrap_or_else(user_name)
    }

    pub fn priority(&self) -> i32 {
        self.priority.saturating_sub(self.nice)
    }

    pub fn terms(&self) -> Terms {
        Terms { warning: self.signal, grace_ms: self.grace, ..Terms::default() }
    }

    /// For so many nodes, the fullest of which has `per_node` ranks.
    pub fn devices(&self, nodes: u32, per_node: u32) -> Option<Need> {
        let mut set = self.gres.clone().map_or(Vec::new(), |Amounts(all)| all);
        let is_for_each_rank =
            self.gpus_per_task.is_some() && set.iter().all(|one| devices::kind(&one.name) == GPU);
        let ranks_to_a_set = if is_for_each_rank { 1 } else { per_node };
        let scaled = |amount: &Option<Amount>, times: u32, parts: u32| {
            amount
                .clone()
                .map(|one| Amount { count: one.count.saturating_mul(times).div_ceil(parts), ..one })
        };
        let gpus = scaled(&self.gpus, 1, nodes).or(self.gpus_per_node.clone());
        if let Some(gpus) = gpus.or(scaled(&self.gpus_per_task, ranks_to_a_set, 1)) {
            set.retain(|one| devices::kind(&one.name) != GPU);
            set.push(gpus);
        }
        set.retain(|one| one.count > 0);
        (!set.is_empty()).then_some(Need { set, ranks_to_a_set })
    }

    pub fn for_ranks(&self, ranks: u32) -> Resources {
        let cores_per_rank = self.cpus_per_task.unwrap_or(1);
        let cores = u64::from(ranks) * u64::from(cores_per_rank);
        let memory_bytes = self.mem.or(self.mem_per_cpu.map(|bytes| bytes.saturating_mul(cores)));
        let constraints = self.constraint.iter().flat_map(|all| all.split(['&', ',']));
        let wanted = constraints.chain(self.partition.as_deref());
        let choices =
            |any: &str| any.split(['|', ',']).map(|label| label.trim().to_owned()).collect();
        Resources {
            cores_per_rank,
            is_pinned: self.cpus_per_task.is_some(),
            // As for Slurm, zero is no limit.
            memory_bytes: memory_bytes.filter(|&bytes| bytes > 0),
            time_ms: self.time.filter(|&ms| ms > 0),
            labels: wanted.filter(|any| !any.is_empty()).map(choices).collect(),
            devices: self.devices(1, ranks),
        }
    }
}
