//! Joining with a token. clap never parses one, since its errors repeat what they were given.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use cmde_protocol::{Address, Role};
use cmde_transport::{Credentials, Error, Token};

use crate::outcome::usage;
use crate::text;

pub const VARIABLE: &str = "CMDE_TOKEN";
const FILE_BYTES: u64 = 16 << 10;
const RETRY: Duration = Duration::from_secs(1);
/// The extension of a file beside the credentials, with the hash of the token that they came from.
const JOINED_WITH: &str = "joined-with";

pub fn is_like_one(word: &str) -> bool {
    Token::parse(word).is_ok()
}

/// Reads the token from the file, or else from the text. `None` if there is no file and no text.
pub fn given(text: Option<&str>, file: Option<&Path>, role: Role) -> Result<Option<Token>> {
    let text = match (file, text) {
        (Some(path), _) => {
            let mut bytes = Vec::new();
            let read = std::fs::File::open(path)
                .and_then(|file| file.take(FILE_BYTES).read_to_end(&mut bytes));
            // The file's name is left out, in case the user gave the token as that.
            read.map_err(|error| {
                usage(format!("cannot read the token's file: {error}; check its path"))
            })?;
            text::decode(&bytes).0.into_owned()
        }
        (None, Some(text)) if !text.is_empty() => text.into(),
        _ => return Ok(None),
    };
    match Token::parse(&text).map_err(usage)? {
        token if token.role == role => Ok(Some(token)),
        token => Err(usage(format!(
            "the token is for the role {}: ask for one from `cmde invite {role}`",
            token.role
        ))),
    }
}

/// Gets a key and keeps it in `state`, unless this token has given one before. A component
/// `is_patient`, since it may start before its dispatcher.
pub async fn join(
    token: &Token,
    state: &Path,
    name: &str,
    is_patient: bool,
) -> Result<Credentials> {
    let note = Credentials::path_in(state, token.role).with_extension(JOINED_WITH);
    let mark = blake3::hash(&token.secret).to_string();
    if std::fs::read_to_string(&note).is_ok_and(|known| known == mark)
        && let Ok(credentials) = Credentials::load(state, token.role)
    {
        return Ok(credentials);
    }
    let Address { name: host, ip, .. } = &token.dispatcher;
    let place = host.clone().or(ip.map(|ip| ip.to_string())).unwrap_or_default();
    let mut has_told = false;
    let persists = async |error: &Error| {
        if is_patient {
            if !std::mem::replace(&mut has_told, true) {
                tracing::info!("waiting for the dispatcher at {place}: {error}");
            }
            tokio::time::sleep(RETRY).await;
        }
        is_patient
    };
    let credentials = match token.redeem(name, persists).await {
        Err(Error::Refused(cause)) => return Err(usage(cause)),
        outcome => outcome.with_context(|| format!("cannot reach the dispatcher at {place}"))?,
    };
    let stored = credentials.store(state).and_then(|()| Ok(std::fs::write(note, mark)?));
    stored.with_context(|| format!("cannot keep the key in {}", state.display()))?;
    Ok(credentials)
}
