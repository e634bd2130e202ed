//! Runs executors as batch jobs of another scheduler, for as long as work waits.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use cmde_batch::job::spellings;
use cmde_client::outcome::{Failure, Outcome, say, usage};
use cmde_client::{Client, token};
use cmde_protocol::access::Invitation;
use cmde_protocol::client::{Reply, Request, Shape, Shortfall};
use cmde_protocol::duration::milliseconds;
use cmde_protocol::limits::{DRAIN_MS, RANKS};
use cmde_protocol::status::ComponentState;
use cmde_protocol::{ComponentId, JobId, Role};
use tokio::time::Instant;

use crate::offer::Offer;
use crate::scheduler::{Scheduler, Wish};

const NAME: &str = "cmde-executor";
const ROUND: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A token lasts longer than a batch job waits in any queue.
const TOKEN_MS: u64 = 30 * 24 * 3_600_000;
/// An executor begins to hand over so long before its allocation ends, or a quarter of that.
const MARGIN_MS: u64 = 120_000;
/// An executor whose allocator has been killed goes by itself, this much later than it would have.
const ORPHAN_MS: u64 = 300_000;

#[derive(Args)]
pub struct Options {
    scheduler: Scheduler,
    /// The most allocations at one time, waiting or running; each is one node
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4_096))]
    max: u32,
    /// The cores of each allocation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: u32,
    #[command(flatten)]
    offer: Offer,
    /// The time limit of each allocation; its ranks move shortly before that
    #[arg(short = 't', long, value_name = "TIME", value_parser = time_limit, default_value = "1h")]
    time: u64,
    /// Let an allocation go when it has had no work for this long
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = "2m")]
    idle: u64,
    /// How often the scheduler is asked about the allocations
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = "30s")]
    poll: u64,
    /// More options for sbatch or qsub, such as --partition=short
    #[arg(last = true, value_name = "OPTIONS")]
    scheduler_options: Vec<String>,
}

fn time_limit(text: &str) -> Result<u64, String> {
    Some(spellings::time_limit(text)?).filter(|&ms| ms >= 10_000).ok_or("give 10s or more".into())
}

struct Allocation {
    /// The scheduler's id for the batch job.
    id: String,
    /// The id of its token, and so a label of its executor's.
    token: String,
    has_joined: bool,
    /// When the allocation last had work.
    wanted_at: Instant,
    is_let_go: bool,
}

struct Allocator {
    options: Options,
    client: Client,
    allocations: Vec<Allocation>,
    asked_at: Instant,
    has_submitted: bool,
    /// The last job that was reported as too large, so that it is reported once.
    too_large: Option<JobId>,
    /// Failures in a row, and when the next try is due.
    failures: u32,
    retry_at: Instant,
}

/// Allocates until the interruption, and then gives every allocation back.
pub async fn run(options: Options, client: Client, interruption: impl Future) -> Outcome {
    let now = Instant::now();
    let mut allocator = Allocator {
        options,
        client,
        allocations: Vec::new(),
        asked_at: now,
        has_submitted: false,
        too_large: None,
        failures: 0,
        retry_at: now,
    };
    let mut interruption = std::pin::pin!(interruption);
    // An interruption is taken only between rounds, so that no submitted allocation goes unrecorded.
    let outcome = loop {
        if let Err(error) = allocator.round().await {
            break Err(error);
        }
        tokio::select! {
            _ = &mut interruption => break Ok(0),
            () = tokio::time::sleep(ROUND) => {}
        }
    };
    allocator.end().await;
    outcome
}

impl Allocator {
    fn fail(&mut self, cause: impl std::fmt::Display) {
        let pause = LONGEST_PAUSE.min(Duration::from_secs(1 << self.failures.min(10)));
        (self.failures, self.retry_at) = (self.failures + 1, Instant::now() + pause);
        say(format_args!(
            "{cause}; the next allocation is submitted in {} s at the earliest",
            pause.as_secs()
        ));
    }

    async fn round(&mut self) -> Result<()> {
        if self.asked_at.elapsed().as_millis() >= self.options.poll.into()
            && !self.allocations.is_empty()
        {
            self.asked_at = Instant::now();
            self.forget_ended().await;
        }
        let Ok(components) = self.client.components().await else { return Ok(()) };
        let mut executors: Vec<Option<ComponentId>> = Vec::new();
        for allocation in &mut self.allocations {
            let mut own =
                components.iter().filter(|one| one.labels.contains(&allocation.token)).peekable();
            if own.peek().is_some() && !std::mem::replace(&mut allocation.has_joined, true) {
                say(format_args!("allocation {} has joined", allocation.id));
                self.failures = 0;
            }
            let up = own.find(|one| one.state == ComponentState::Up);
            executors.push(up.and_then(|one| one.id.parse().ok()));
        }
        let Options { max, slots, offer, idle, .. } = &self.options;
        let most = max - executors.iter().flatten().count() as u32;
        let shape = Shape {
            slots: *slots,
            memory_bytes: offer.memory,
            labels: offer.labels.clone(),
            devices: offer.devices(),
            most,
        };
        let pick =
            |reply| if let Reply::Shortfall(shortfall) = reply { Some(shortfall) } else { None };
        let Shortfall { executors: mut wanted, idle: unused, too_large } =
            match self.client.call(Request::Shortfall(shape), pick).await {
                Err(error) if error.is::<Failure>() => return Err(error),
                Err(_) => return Ok(()),
                Ok(shortfall) => shortfall,
            };
        if let Some(job) = too_large.filter(|&job| self.too_large.replace(job) != Some(job)) {
            say(format_args!(
                "job {job} would not fit on all allocations together: raise --max, --slots or --memory"
            ));
        }
        let (idle, room) = (Duration::from_millis(*idle), *max as usize - self.allocations.len());
        for (allocation, executor) in
            self.allocations.iter_mut().zip(executors).filter(|(one, _)| !one.is_let_go)
        {
            let is_awaited = !allocation.has_joined && wanted > 0;
            wanted -= u32::from(is_awaited);
            if is_awaited || executor.is_some_and(|executor| !unused.contains(&executor)) {
                allocation.wanted_at = Instant::now();
            } else if allocation.wanted_at.elapsed() >= idle {
                say(format_args!("allocation {} has no work, and is let go", allocation.id));
                allocation.is_let_go = match executor {
                    Some(component) => self.client.drain(component, MARGIN_MS).await.is_ok(),
                    None => self.options.scheduler.cancel(&allocation.id).await.is_ok(),
                };
                allocation.wanted_at = Instant::now();
            }
        }
        for _ in 0..room.min(wanted as usize) {
            if self.retry_at <= Instant::now() {
                self.submit().await?;
            }
        }
        Ok(())
    }

    async fn forget_ended(&mut self) {
        let ids = Vec::from_iter(self.allocations.iter().map(|allocation| allocation.id.as_str()));
        let open = match self.options.scheduler.open(&ids).await {
            Ok(open) => open,
            Err(error) => return say(format_args!("{error:#}")),
        };
        let ended = self.allocations.extract_if(.., |allocation| !open.contains(&allocation.id));
        for ended in Vec::from_iter(ended) {
            match ended.has_joined || ended.is_let_go {
                true => say(format_args!("allocation {} has ended", ended.id)),
                false => self.fail(format_args!(
                    "allocation {} has ended without joining: see its log, named {NAME}*",
                    ended.id
                )),
            }
            self.revoke(ended.token).await;
        }
    }

    /// A failure is only reported, since a dispatcher restored from a backup may not know the token.
    async fn revoke(&mut self, token: String) {
        let request = Request::Revoke { id: token.clone(), with_members: true };
        if let Err(error) = self.client.command(request).await {
            say(format_args!("{token} is not revoked: {error:#}"));
        }
    }

    async fn submit(&mut self) -> Result<()> {
        let invitation = Invitation::new(Role::Executor, TOKEN_MS);
        let (token, text) = match self.client.invite(invitation).await {
            Err(error) if !error.is::<Failure>() => return Ok(()),
            outcome => outcome?,
        };
        let Options { scheduler, slots, offer, time, idle, scheduler_options, .. } = &self.options;
        let margin_ms = MARGIN_MS.min(time / 4);
        let own = format!(
            "executor --temporary --unconfined --take-calls --slots={slots} --label={token} --leave-after={}ms --drain-deadline={}ms --leave-when-idle={}ms",
            time - margin_ms,
            margin_ms.min(DRAIN_MS),
            idle.saturating_add(ORPHAN_MS)
        );
        let cmde = std::env::current_exe()?.to_string_lossy().into_owned();
        let own = own.split(' ').map(String::from);
        let words = Vec::from_iter([cmde].into_iter().chain(own).chain(offer.words()));
        let script = format!(
            "#!/bin/sh\nexport {}={text}\nexec {}\n",
            token::VARIABLE,
            shlex::try_join(words.iter().map(String::as_str))?
        );
        let wish = Wish {
            name: NAME,
            cores: *slots,
            memory_bytes: offer.memory,
            gpus: offer.gpus(),
            seconds: time / 1_000,
            options: scheduler_options,
        };
        match scheduler.submit(wish, &script).await {
            Ok(id) => {
                say(format_args!("allocation {id} is submitted"));
                self.has_submitted = true;
                self.allocations.push(Allocation {
                    id,
                    token,
                    has_joined: false,
                    wanted_at: Instant::now(),
                    is_let_go: false,
                });
            }
            Err(error) => {
                self.revoke(token).await;
                if !self.has_submitted {
                    return Err(usage(format!("{error:#}; mend that, or the options after --")));
                }
                self.fail(format_args!("{error:#}"));
            }
        }
        Ok(())
    }

    /// Ranks are saved before their allocations go.
    async fn end(mut self) {
        let tokens = Vec::from_iter(self.allocations.iter().map(|one| one.token.clone()));
        let hand_over = async {
            loop {
                let mut own = self.client.components().await?;
                own.retain(|one| !one.state.is_gone());
                own.retain(|one| tokens.iter().any(|token| one.labels.contains(token)));
                if own.is_empty() {
                    break;
                }
                for component in own.iter().filter_map(|one| one.id.parse().ok()) {
                    self.client.drain(component, DRAIN_MS).await?;
                }
                tokio::time::sleep(ROUND).await;
            }
            for token in tokens {
                self.revoke(token).await;
            }
            anyhow::Ok(())
        };
        let _ = tokio::time::timeout(2 * Duration::from_millis(DRAIN_MS), hand_over).await;
        for allocation in &self.allocations {
            // Most batch jobs have ended with their executors.
            let _ = self.options.scheduler.cancel(&allocation.id).await;
        }
    }
}
