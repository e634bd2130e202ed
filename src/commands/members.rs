//! `cmde invite`, `login`, `members` and `revoke`

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use cmde_allocation::cluster::lock;
use cmde_batch::job::resources::user_name;
use cmde_client::outcome::{Outcome, print, say, usage};
use cmde_client::table::{Table, duration, or_dash, spelling};
use cmde_client::{Client, ClusterOption, home, token};
use cmde_protocol::Role;
use cmde_protocol::access::Invitation;
use cmde_protocol::client::{Reply, Request};
use cmde_protocol::duration::milliseconds;
use cmde_transport::Credentials;

#[derive(Clone, Copy, ValueEnum)]
enum Invited {
    Executor,
    ChannelMemory,
    CheckpointServer,
    Client,
}

#[derive(Args)]
pub struct Invite {
    role: Invited,
    /// The token is good for this long; what has joined with it stays
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = "24h")]
    expires: u64,
    /// Let any number join with it
    #[arg(long)]
    reusable: bool,
    /// For a client: whose jobs it has, on whichever machine [default: each that joins is a user of its own]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// For a client: let it see and end all jobs, and invite, revoke, drain and allocate
    #[arg(long)]
    admin: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn invite(Invite { role, expires, reusable, user, admin, cluster }: Invite) -> Outcome {
    let role = match role {
        Invited::Executor => Role::Executor,
        Invited::ChannelMemory => Role::ChannelMemory,
        Invited::CheckpointServer => Role::CheckpointServer,
        Invited::Client => Role::Client,
    };
    let invitation =
        Invitation { role, lasts_ms: expires, is_reusable: reusable, user, is_admin: admin };
    let (id, text) = cluster.connect().await?.invite(invitation).await?;
    let command = if role == Role::Client { "login".into() } else { format!("{role} --join") };
    say(format_args!(
        "this is {id}; keep it secret, and on the other machine run: cmde {command} TOKEN"
    ));
    print(text).map(|()| 0)
}

#[derive(Args)]
pub struct Login {
    /// From `cmde invite client`
    #[arg(env = token::VARIABLE, hide_env_values = true)]
    token: Option<String>,
    /// Read the token from this file
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
}

pub async fn login(Login { token, join_file }: Login) -> Outcome {
    let token = token::given(token.as_deref(), join_file.as_deref(), Role::Client)?;
    let token = token.ok_or_else(|| usage("give it a token from `cmde invite client`"))?;
    let directory = home::login()
        .ok_or_else(|| usage("there is no place for the key: set HOME or XDG_CONFIG_HOME"))?;
    lock::create_private_directory(&directory)?;
    let path = Credentials::path_in(&directory, Role::Client);
    let before = std::fs::read(&path).ok();
    token::join(&token, &directory, &user_name(), false).await?;
    // The earlier key is kept, since it is the only way to that user's jobs.
    if let Some(before) =
        before.filter(|before| std::fs::read(&path).is_ok_and(|now| now != *before))
    {
        let mut builder = tempfile::Builder::new();
        builder.prefix("client-").suffix(".json").disable_cleanup(true);
        let mut kept = builder.tempfile_in(&directory)?;
        std::io::Write::write_all(&mut kept, &before)?;
        say(format_args!("the earlier login is kept, for --cluster {}", kept.path().display()));
    }
    Client::connect(&path).await?.components().await?;
    say(format_args!(
        "commands now use this cluster; `cmde run` does with --cluster {}",
        path.display()
    ));
    Ok(0)
}

#[derive(Args)]
pub struct Members {
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn list(Members { json, cluster }: Members) -> Outcome {
    let pick = |reply| if let Reply::Members(members) = reply { Some(members) } else { None };
    let members = cluster.connect().await?.call(Request::Members, pick).await?;
    if json {
        return print(serde_json::to_string_pretty(&serde_json::json!({ "members": members }))?)
            .map(|()| 0);
    }
    let now_ms = std::time::UNIX_EPOCH.elapsed()?.as_millis() as u64;
    let rows = members.into_iter().map(|one| {
        let left_ms = one.expires_ms.and_then(|ms| ms.checked_sub(now_ms));
        let notes = [
            one.admin.then_some("admin".into()),
            one.reusable.then_some("reusable".into()),
            one.token.map(|id| format!("from {id}")),
        ];
        [
            one.id,
            one.role.to_string(),
            or_dash(one.name),
            spelling(one.state),
            or_dash(left_ms.map(|ms| format!("in {}", duration(ms)))),
            Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ]
    });
    print(Table::new(["ID", "ROLE", "NAME", "STATE", "EXPIRES", "NOTES"], rows)).map(|()| 0)
}

#[derive(Args)]
pub struct Revoke {
    /// A token or a key from `cmde members`, or a component from `cmde status`
    id: String,
    /// With a token, also all that have joined with it
    #[arg(long)]
    members: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn revoke(Revoke { id, members, cluster }: Revoke) -> Outcome {
    let request = Request::Revoke { id, with_members: members };
    cluster.connect().await?.command(request).await.map(|()| 0)
}
