//! A token: all that a machine needs to find a cluster, know it for the right one, and get a key.

use cmde_protocol::access::{Admission, Secret};
use cmde_protocol::{Address, Message, Role, codec};
use data_encoding::BASE32_NOPAD;
use serde::{Deserialize, Serialize};

use crate::keys::fresh_key;
use crate::tls::{Anchor, secret};
use crate::{Credentials, Error, Keys, Link, Network};

/// The version follows it, and then a dash.
const PREFIX: &str = "cmde";
const VERSION: &str = "1";
const CHECK_BYTES: usize = 3;
const ANSWER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// It has no `Debug` or `Display`, so that it cannot get into a log.
#[derive(Serialize, Deserialize)]
pub struct Token {
    pub role: Role,
    pub dispatcher: Address,
    authority: Anchor,
    pub secret: Secret,
}

impl Token {
    pub fn new(role: Role, dispatcher: &Address, keys: &Keys) -> Result<Self, Error> {
        let dispatcher = Address { unix: None, ..dispatcher.clone() };
        Ok(Self { role, dispatcher, authority: Anchor::of(keys)?, secret: secret()? })
    }

    pub fn text(&self) -> String {
        let body = codec::encode(self);
        let bytes = [&body[..], &blake3::hash(&body).as_bytes()[..CHECK_BYTES]].concat();
        format!("{PREFIX}{VERSION}-{}", BASE32_NOPAD.encode(&bytes).to_lowercase())
    }

    /// Takes it as mail and editors leave it: wrapped, quoted or with a byte-order mark. No error
    /// repeats any of it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_noise =
            |letter: char| letter.is_whitespace() || "\u{feff}\u{200b}\"'`“”‘’".contains(letter);
        let text = text.replace(is_noise, "").to_lowercase();
        let parts = text.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
        let Some((version, digits)) = parts.filter(|(version, _)| version.parse::<u16>().is_ok())
        else {
            return Err(format!(
                "that is no token: one begins with {PREFIX}{VERSION}-, and `cmde invite` prints it"
            ));
        };
        if version != VERSION {
            return Err(format!(
                "the token has version {version}, and this cmde reads {VERSION}: use one release everywhere"
            ));
        }
        let bytes = BASE32_NOPAD.decode(digits.to_uppercase().as_bytes()).unwrap_or_default();
        let whole = bytes.split_last_chunk::<CHECK_BYTES>();
        let whole = whole.filter(|(body, check)| blake3::hash(body).as_bytes().starts_with(*check));
        let token = whole.and_then(|(body, _)| codec::decode(body).ok());
        token.ok_or(
            "the token is cut short or mistyped: copy all of it again, and nothing else".into(),
        )
    }

    /// A link on which only the dispatcher has shown who it is.
    pub async fn connect_as_guest(&self) -> Result<Link, Error> {
        Network::as_guest(self.authority.clone()).connect(&self.dispatcher, Role::Dispatcher).await
    }

    /// Makes a key, which never leaves this host, and has the dispatcher certify it. While that
    /// cannot be reached, `persists` is told why, and decides whether to try again.
    pub async fn redeem(
        &self,
        name: &str,
        mut persists: impl AsyncFnMut(&Error) -> bool,
    ) -> Result<Credentials, Error> {
        let (key, public_key) = fresh_key()?;
        let application = Admission::Apply { token: self.secret, public_key, name: name.into() };
        loop {
            let call = async {
                let mut link = self.connect_as_guest().await?;
                let answer =
                    tokio::time::timeout(ANSWER_TIMEOUT, link.call(application.clone())).await;
                answer.unwrap_or(Err(Error::TimedOut))
            };
            match call.await.map(|frame| frame.message) {
                Ok(Message::Admission(Admission::Granted { authority, certificate, pass_key })) => {
                    let keys = Keys { authority, certificate, key, authority_key: None, pass_key };
                    return Ok(Credentials::new(self.role, self.dispatcher.clone(), Some(keys)));
                }
                Ok(Message::Admission(Admission::Refused(cause))) => {
                    return Err(Error::Refused(cause));
                }
                Ok(_) => return Err(Error::Stranger),
                Err(Error::Frame(error)) => return Err(Error::Refused(error.to_string())),
                Err(Error::Untrusted(_)) => {
                    let cause =
                        "another cluster answers at the token's address: ask for a new token";
                    return Err(Error::Refused(cause.into()));
                }
                Err(error) if !persists(&error).await => return Err(error),
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_the_mail_and_no_typing_error() {
        let token =
            Token::new(Role::Executor, &Address::default(), &Keys::generate().unwrap()[0]).unwrap();
        let text = token.text();
        let mailed = format!("\u{feff}“{}\r\n  {}”\n", &text[..72], text[72..].to_uppercase());
        assert_eq!(Token::parse(&mailed).unwrap().secret, token.secret);
        for place in 0..text.len() {
            let other = if &text[place..=place] == "a" { "b" } else { "a" };
            assert!(Token::parse(&[&text[..place], other, &text[place + 1..]].concat()).is_err());
            assert!(Token::parse(&text[..place]).is_err());
        }
        assert!(Token::parse(&text.replacen('1', "2", 1)).err().unwrap().contains("version 2"));
    }
}
