//! A cloud's notice that it is about to take this machine back.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;

/// All three clouds have their metadata service here.
const SERVICE: &str = "http://169.254.169.254";
const SERVICE_VARIABLE: &str = "CMDE_METADATA_URL";
/// The shortest notice, Google's and Azure's, is 30 seconds.
const POLL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, ValueEnum)]
pub enum Cloud {
    Aws,
    Gce,
    Azure,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Scheduled {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_type: String,
    resources: Vec<String>,
}

async fn text(request: RequestBuilder) -> Result<String> {
    Ok(request.send().await?.error_for_status()?.text().await?)
}

impl Cloud {
    async fn has_given_notice(self, client: &Client, service: &str) -> Result<bool> {
        let get = |path: &str| client.get(format!("{service}/{path}"));
        match self {
            Self::Aws => {
                let ask = client.put(format!("{service}/latest/api/token"));
                let token = text(ask.header("X-aws-ec2-metadata-token-ttl-seconds", "60")).await?;
                let ask = get("latest/meta-data/spot/instance-action");
                let answer = ask.header("X-aws-ec2-metadata-token", token).send().await?;
                Ok(answer.status() != StatusCode::NOT_FOUND
                    && answer.error_for_status().map(|_| true)?)
            }
            Self::Gce => {
                let ask = get("computeMetadata/v1/instance/preempted");
                Ok(text(ask.header("Metadata-Flavor", "Google")).await?.trim() == "TRUE")
            }
            Self::Azure => {
                let ask = |path| text(get(path).header("Metadata", "true"));
                let scheduled = ask("metadata/scheduledevents?api-version=2020-07-01").await?;
                let Scheduled { mut events } = serde_json::from_str(&scheduled)?;
                events.retain(|event| ["Preempt", "Terminate"].contains(&&event.event_type[..]));
                if events.is_empty() {
                    return Ok(false);
                }
                // A machine is also told of the others in its scale set.
                let own = ask("metadata/instance/compute/name?api-version=2021-02-01&format=text")
                    .await?;
                Ok(events.iter().flat_map(|event| &event.resources).any(|name| name == own.trim()))
            }
        }
    }
}

/// Completes at the notice, and so never without a cloud. `warn` is told when the service begins to fail.
pub async fn notice(cloud: Option<Cloud>, warn: impl Fn(String)) {
    let Some(cloud) = cloud else { return std::future::pending().await };
    let service = std::env::var(SERVICE_VARIABLE).unwrap_or(SERVICE.into());
    let (mut client, mut is_failing) = (None, false);
    loop {
        let ask = async {
            let client = match &mut client {
                Some(client) => client,
                none => none.insert(Client::builder().no_proxy().timeout(PATIENCE).build()?),
            };
            cloud.has_given_notice(client, service.trim_end_matches('/')).await
        };
        match ask.await {
            Ok(true) => return,
            Ok(false) => is_failing = false,
            Err(_) if std::mem::replace(&mut is_failing, true) => {}
            Err(error) => warn(format!(
                "no notice of preemption can be seen for now: {error:#}; is --preemption-notice this machine's cloud?"
            )),
        }
        tokio::time::sleep(POLL).await;
    }
}
