//! `cmde dispatcher`, `cmde channel-memory` and `cmde checkpoint-server`

use anyhow::{Context, Result};
use clap::Args;
use cmde_checkpoint_server::{BucketAddress, Place};
use cmde_client::outcome::{Outcome, usage};
use cmde_component::joining::Joining;
use cmde_component::listening::Listening;
use cmde_component::tenure::{Common, Tenure};
use cmde_protocol::duration::milliseconds;
use cmde_protocol::{Role, Transport};
use cmde_transport::{Enrolment, Listener, Member};

/// For a dispatcher to store that it has ended in order, which a full disk would hold up.
const LAST_WRITE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Args)]
pub struct Dispatcher {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    listening: Listening,
    /// The links between hosts: auto, quic, tls, or tcp, which is not encrypted [default: auto]
    #[arg(long, value_name = "KIND", requires = "listen")]
    transport: Option<Transport>,
    /// Where the live page and the metrics are served, or off; beyond loopback they need the token of `cmde page` [default: a port of 127.0.0.1]
    #[arg(long, value_name = "ADDR")]
    page: Option<cmde_web::Place>,
    /// Take injected faults, by which any user can end any component
    #[arg(long)]
    allow_chaos: bool,
    /// A component that is silent for this long is replaced
    #[arg(long, value_name = "DURATION", value_parser = timeout, default_value = "15s")]
    timeout: u64,
    #[arg(long, hide = true, requires = "listen")]
    no_unix: bool,
}

pub fn timeout(text: &str) -> Result<u64, String> {
    let is_sound = |ms: &u64| (1_000..=24 * 3_600_000).contains(ms);
    Some(milliseconds(text)?).filter(is_sound).ok_or("choose between 1s and 24h".into())
}

#[derive(Args)]
pub struct Server {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    joining: Joining,
    #[command(flatten)]
    listening: Listening,
}

#[derive(Args)]
pub struct CheckpointServer {
    #[command(flatten)]
    server: Server,
    /// Keep images in S3, with the endpoint and the keys in the usual AWS_ variables [default: in its state]
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    store: Option<BucketAddress>,
    /// With no keys in those, ask the cloud for this machine's own
    #[arg(long, requires = "store")]
    instance_credentials: bool,
}

impl Server {
    async fn serve(
        &self,
        role: Role,
        work: impl AsyncFnOnce(Enrolment, Listener, &Tenure) -> Result<()>,
    ) -> Outcome {
        self.listening.check()?;
        let tenure = self.common.begin(role)?;
        let mut terminate = Box::pin(tenure.notice()?);
        let way = self.joining.way(&tenure.state, role)?;
        let work = async {
            let membership = tokio::select! {
                membership = self.joining.enter(way, &tenure.state, role) => membership?,
                () = &mut terminate => return Ok(()),
            };
            let ((enrolment, give_notice), deadline) =
                (membership.enrolment(None), membership.drain_deadline);
            tokio::spawn(async move {
                terminate.await;
                give_notice.send(deadline)
            });
            let Listening { listen, advertise } = &self.listening;
            let listener = Member::address(&enrolment, *listen, advertise.clone())
                .await
                .and_then(|address| enrolment.network.listen(address))
                .context("cannot listen")?;
            work(enrolment, listener, &tenure).await?;
            membership.outcome()
        };
        tenure.serve(work).await
    }
}

pub async fn dispatcher(
    Dispatcher { common, listening, transport, page, allow_chaos, timeout, no_unix }: Dispatcher,
) -> Outcome {
    listening.check()?;
    let tenure = common.begin(Role::Dispatcher)?;
    cmde_web::open(page.unwrap_or_default(), &tenure.state)?;
    let config = cmde_dispatcher::Config {
        directory: tenure.state.clone(),
        ip: listening.listen,
        name: listening.advertise,
        transport,
        unix: !no_unix,
        settings: cmde_dispatcher::Settings { allows_chaos: allow_chaos, timeout_ms: timeout },
        sync: tenure.is_durable,
    };
    // All that a dispatcher has acknowledged is stored, so it has nothing to hand over.
    let (stop, stopped) = (tenure.notice()?, tenure.notice()?);
    let work = async {
        tokio::select! {
            () = cmde_transport::seldom(async { stopped.await; tokio::time::sleep(LAST_WRITE_PATIENCE).await }) => Ok(()),
            outcome = cmde_dispatcher::serve(config, stop) => outcome,
        }
    };
    tenure.serve(work).await
}

pub async fn channel_memory(server: Server) -> Outcome {
    let work = async |enrolment, listener, tenure: &Tenure| {
        cmde_channel_memory::serve(enrolment, listener, tenure.state.clone()).await;
        Ok(())
    };
    server.serve(Role::ChannelMemory, work).await
}

pub async fn checkpoint_server(
    CheckpointServer { server, store, instance_credentials }: CheckpointServer,
) -> Outcome {
    let has_keys = ["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    if store.is_some() && !has_keys && !instance_credentials {
        return Err(usage(
            "--store needs keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give --instance-credentials",
        ));
    }
    let is_plain = |name| std::env::var(name).is_ok_and(|url| url.starts_with("http:"));
    if store.is_some()
        && ["AWS_ENDPOINT", "AWS_ENDPOINT_URL"].into_iter().any(is_plain)
        && std::env::var_os("AWS_ALLOW_HTTP").is_none()
    {
        return Err(usage(
            "the endpoint of --store is not encrypted: use https, or set AWS_ALLOW_HTTP=true",
        ));
    }
    let work = async |enrolment, listener, tenure: &Tenure| {
        let (place, name) = match store {
            Some(address) => (Place::Bucket(address), "S3".into()),
            None => (
                Place::Directory { path: tenure.state.clone(), sync: tenure.is_durable },
                tenure.state.display().to_string(),
            ),
        };
        match cmde_checkpoint_server::serve(enrolment, listener, place).await {
            // With this status the server is not restarted, which would take the store back.
            Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {
                Err(usage(error.to_string()))
            }
            outcome => outcome.with_context(|| format!("cannot use the store in {name}")),
        }
    };
    server.serve(Role::CheckpointServer, work).await
}
