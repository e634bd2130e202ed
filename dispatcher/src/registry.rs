//! The cluster's tokens and keys. Of a token, only its secret's hash is kept.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use cmde_protocol::access::{Admission, Invitation, KeyId, Listed, Secret, Standing};
use cmde_protocol::client::Reply;
use cmde_protocol::limits::{TOKENS_AND_KEYS, USER_NAME_BYTES};
use cmde_protocol::{Address, Role};
use cmde_transport::{Keys, Token};

use crate::database::Database;
use crate::machine::Change;
use crate::records::Enrolled;

/// A token or key that is of no more use is listed for so long, which explains a refusal.
const REMEMBERED_MS: u64 = 30 * 24 * 3_600_000;

pub struct KeyRegistry {
    entries: BTreeMap<String, Enrolled>,
    /// `None` in a cluster of one host.
    pub keys: Option<Keys>,
    address: Address,
}

fn token_id(mark: &[u8; 32]) -> String {
    format!("token-{}", &blake3::Hash::from_bytes(*mark).to_hex()[..12])
}

fn is_of_a_name(letter: char) -> bool {
    letter.is_alphanumeric() || "._-@".contains(letter)
}

impl Enrolled {
    fn standing(&self, now_ms: u64) -> Standing {
        match self.listed.state {
            Standing::Valid if self.listed.expires_ms.is_some_and(|ms| ms <= now_ms) => {
                Standing::Expired
            }
            state => state,
        }
    }
}

impl KeyRegistry {
    pub fn load(database: &Database, keys: Option<Keys>, address: Address) -> Result<Self> {
        let entries = database.keys()?.into_iter().map(|entry| (entry.listed.id.clone(), entry));
        Ok(Self { entries: entries.collect(), keys, address })
    }

    pub fn valid_keys(&self) -> Vec<KeyId> {
        let valid = self.entries.iter().filter(|(_, entry)| entry.listed.state == Standing::Valid);
        valid.filter_map(|(id, _)| id.parse().ok()).collect()
    }

    /// The one account that a client's key has to do with. `None` for an administrator's.
    pub fn account(&self, key: KeyId) -> Option<String> {
        let listed = self.entries.get(&key.to_string()).map(|entry| &entry.listed);
        let is_admin = key == KeyId::FOUNDER || listed.is_some_and(|listed| listed.admin);
        (!is_admin)
            .then(|| listed.and_then(|listed| listed.name.clone()).unwrap_or(key.to_string()))
    }

    pub fn list(&self, now_ms: u64) -> Vec<Listed> {
        let listed =
            |entry: &Enrolled| Listed { state: entry.standing(now_ms), ..entry.listed.clone() };
        let mut all = Vec::from_iter(self.entries.values().map(listed));
        all.sort_by_key(|listed| listed.created_ms);
        all
    }

    /// Stored first, so that nothing is granted that a restart would forget.
    fn put(&mut self, database: &mut Database, changed: Vec<Enrolled>, now_ms: u64) -> Result<()> {
        let is_stale = |entry: &&Enrolled| {
            let ended_ms = entry.revoked_ms.or(entry.listed.expires_ms);
            ended_ms.is_some_and(|ms| ms.saturating_add(REMEMBERED_MS) < now_ms)
        };
        let stale = self.entries.values().filter(is_stale);
        let stale = Vec::from_iter(stale.map(|entry| entry.listed.id.clone()));
        let mut changes = Vec::from_iter(stale.iter().cloned().map(Change::DropKey));
        changes.extend(changed.iter().cloned().map(Change::Key));
        database.apply(&changes)?;
        stale.iter().for_each(|id| drop(self.entries.remove(id)));
        self.entries.extend(changed.into_iter().map(|entry| (entry.listed.id.clone(), entry)));
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        ensure!(
            self.entries.len() < TOKENS_AND_KEYS,
            "the cluster has its limit of {TOKENS_AND_KEYS} tokens and keys: revoke some, and they go after 30 days"
        );
        Ok(())
    }

    pub fn invite(
        &mut self,
        database: &mut Database,
        invitation: &Invitation,
        now_ms: u64,
    ) -> Result<Reply> {
        let Invitation { role, lasts_ms, is_reusable, user, is_admin } = invitation.clone();
        let Some(keys) = &self.keys else {
            bail!("this cluster listens only on its own host: start it with --listen ADDR")
        };
        self.check_room()?;
        ensure!(role != Role::Dispatcher, "a cluster has one dispatcher: invite another role");
        ensure!(
            role == Role::Client || (user.is_none() && !is_admin),
            "--user and --admin are for a client: drop them"
        );
        ensure!(
            user.as_ref().is_none_or(|name| (1..=USER_NAME_BYTES).contains(&name.len())
                && name.chars().all(is_of_a_name)),
            "a user's name has 1 to {USER_NAME_BYTES} letters, digits and ._-@: choose another"
        );
        let token = Token::new(role, &self.address, keys)?;
        let mark = blake3::hash(&token.secret).into();
        let listed = Listed {
            id: token_id(&mark),
            role,
            name: user,
            admin: is_admin,
            state: Standing::Valid,
            created_ms: now_ms,
            expires_ms: Some(now_ms.saturating_add(lasts_ms)),
            reusable: is_reusable,
            token: None,
        };
        self.put(database, vec![Enrolled { listed, mark, revoked_ms: None }], now_ms)?;
        Ok(Reply::Token { id: token_id(&mark), text: token.text() })
    }

    pub fn admit(
        &mut self,
        database: &mut Database,
        secret: Secret,
        public_key: [u8; 32],
        name: &str,
        now_ms: u64,
    ) -> Result<Admission> {
        let mark = blake3::hash(&secret);
        let token = self.entries.get(&token_id(mark.as_bytes())).filter(|token| mark == token.mark);
        let (Some(mut token), Some(keys)) = (token.cloned(), self.keys.clone()) else {
            bail!("this cluster has no such token: ask for a new one, from `cmde invite`")
        };
        let Listed { id, role, .. } = token.listed.clone();
        let is_the_same = |entry: &&Enrolled| {
            entry.mark == public_key && entry.listed.token.as_ref() == Some(&id)
        };
        if let Some(key) =
            self.entries.values().find(is_the_same).and_then(|entry| entry.listed.id.parse().ok())
        {
            return Ok(keys.grant(role, key, public_key)?);
        }
        match token.standing(now_ms) {
            Standing::Valid => self.check_room()?,
            Standing::Used => {
                bail!("{id} has been used: ask for a new one, or for one that is --reusable")
            }
            Standing::Expired => bail!("{id} has expired: ask for a new one"),
            Standing::Revoked => bail!("{id} has been revoked: ask for a new one"),
        }
        let key = KeyId(cmde_transport::random().max(1));
        let mut own_name: String =
            name.chars().filter(|&letter| is_of_a_name(letter)).take(USER_NAME_BYTES).collect();
        // No user who was invited by name has a # in it.
        if role == Role::Client {
            own_name += &format!("#{:012x}", key.0 >> 16);
        }
        let listed = Listed {
            id: key.to_string(),
            name: token.listed.name.clone().or(Some(own_name)),
            created_ms: now_ms,
            expires_ms: None,
            reusable: false,
            token: Some(id),
            ..token.listed.clone()
        };
        tracing::info!("{key} has been made for a {role}, with {}", token.listed.id);
        if !token.listed.reusable {
            token.listed.state = Standing::Used;
        }
        let member = Enrolled { listed, mark: public_key, revoked_ms: None };
        self.put(database, vec![token, member], now_ms)?;
        Ok(keys.grant(role, key, public_key)?)
    }

    /// Returns the keys among what it has revoked.
    pub fn revoke(
        &mut self,
        database: &mut Database,
        id: &str,
        with_members: bool,
        now_ms: u64,
    ) -> Result<Vec<KeyId>> {
        let is_meant = |entry: &&Enrolled| {
            entry.listed.id == id || (with_members && entry.listed.token.as_deref() == Some(id))
        };
        let mut meant = Vec::from_iter(self.entries.values().filter(is_meant).cloned());
        ensure!(
            !meant.is_empty(),
            "there is no such token, key or joined component: `cmde members` lists their ids"
        );
        for entry in &mut meant {
            (entry.listed.state, entry.revoked_ms) = (Standing::Revoked, Some(now_ms));
        }
        let keys = meant.iter().filter_map(|entry| entry.listed.id.parse().ok()).collect();
        self.put(database, meant, now_ms).map(|()| keys)
    }
}
