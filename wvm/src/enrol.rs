//! Founding a fleet and joining one: the identities and files that result.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use wvm_fleet::{Authority, Credentials, Enrolment, Invitation, Links, clock, files::write_private, new_key};
use wvm_protocol::{ADMIN_ROLE, Join, routes};
use wvm_types::{Identity, Kind, Labels, Name, text};

use crate::{
    config::{self, HostFile},
    operator::{self, Operator, Trouble},
};
use wvm_author::files::folder_of;

const AUTHORITY_FILE: &str = "authority.key";
const EXAMPLES: &str = r#"
# Nothing is granted until it is written here. After a change, run `wvm check` on this file and send SIGHUP.
#
# [adapters.service.units]
# nginx = "nginx.service"
#
# [[grant]]
# to = "role:admin"
# allow = ["host.facts", "service.restart:nginx"]
"#;

/// Where a new host keeps its things and listens.
pub struct Site {
    pub config: PathBuf,
    pub state_dir: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub dial_out: bool,
}

impl Site {
    fn state_dir(&self) -> Result<PathBuf> {
        Ok(self
            .state_dir
            .as_ref()
            .map_or(Ok(folder_of(&self.config).join(config::default_state_dir())), std::path::absolute)?)
    }

    fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or_else(config::default_listen)
    }

    /// The top of a host's file. A JSON string is a TOML string.
    fn heading(&self, name: &Name, labels: &Labels, address: &str, peers: &[String]) -> Result<String> {
        let mut text = format!("name = \"{name}\"\n");
        text += &if self.dial_out { "dial_out = true\n".into() } else { format!("listen = \"{}\"\n", self.listen()) };
        if address != self.listen().to_string() && !self.dial_out {
            text += &format!("advertise = {}\n", json!(address));
        }
        let labels = text::join(labels.iter().map(|(key, value)| format!(" {} = \"{value}\"", toml_key(key))), ",");
        text +=
            &format!("peers = [{}]\nlabels = {{{labels} }}\n", text::join(peers.iter().map(|peer| json!(peer)), ", "));
        if self.state_dir.is_some() {
            text += &format!("state_dir = {}\n", json!(self.state_dir()?));
        }
        Ok(text)
    }

    /// Gives a host its identity and its file, and with `authority` the CA's key. `rest` follows in the file.
    pub fn settle(
        &self,
        credentials: &Credentials,
        (address, peers): (&str, &[String]),
        authority: Option<&Authority>,
        rest: &str,
    ) -> Result<()> {
        let (identity, state_dir) = (&credentials.signer.identity, self.state_dir()?);
        let mut text = self.heading(&identity.name, &identity.labels, address, peers)?;
        if let Some(authority) = authority {
            authority.save(&state_dir.join(AUTHORITY_FILE))?;
            let from_file = if self.state_dir.is_some() { state_dir.clone() } else { config::default_state_dir() };
            text += &format!("authority = {}\n", json!(from_file.join(AUTHORITY_FILE)));
        }
        credentials.save(&config::identity_dir(&state_dir))?;
        write_private(&self.config, &(text + rest))
    }
}

fn toml_key(key: &Name) -> String {
    if key.as_str().contains('.') { format!("\"{key}\"") } else { key.to_string() }
}

/// Makes a fleet, its first host and its first operator. Gives the host's address.
pub fn init(site: &Site, host: &Enrolment, operator: Name, home: &Path) -> Result<String> {
    ensure!(!site.config.exists(), "{} exists already: name another file with --config", site.config.display());
    let identity_dir = config::identity_dir(&site.state_dir()?);
    ensure!(
        !Credentials::exist_in(&identity_dir),
        "{} holds a host already: name another folder with --state-dir",
        identity_dir.display()
    );
    ensure!(
        !Credentials::exist_in(home),
        "{} holds an operator already: set WVM_HOME to another folder",
        home.display()
    );
    let (now, address) =
        (clock::now(), site.advertise.clone().unwrap_or_else(|| config::default_address(site.listen())));
    let authority = Authority::new(now)?;
    let admin = Enrolment::operator(operator, [ADMIN_ROLE.parse().map_err(anyhow::Error::msg)?]);
    site.settle(&authority.enrol(host, new_key(), now)?, (&address, &[]), Some(&authority), EXAMPLES)?;
    Operator::save(home, &authority.enrol(&admin, new_key(), now)?, vec![address.clone()])?;
    Ok(address)
}

/// The name to join under. A token for many hosts leaves that to the flag, the file, an earlier join, or the machine.
fn name_for(invited: &Identity, given: Option<Name>, known: Option<Name>) -> Result<Name> {
    if !invited.is_for_many {
        ensure!(
            given.is_none_or(|name| name == invited.name),
            "the token is for {} alone: leave --name out",
            invited.name
        );
        return Ok(invited.name.clone());
    }
    let of_machine = || Name::of_host(&config::machine_name()).map_err(|why| anyhow::anyhow!("{why}: give --name"));
    given.or(known).map_or_else(of_machine, Ok)
}

/// Refuses a token and flags that say otherwise than a host's file, which is kept.
fn check_file(file: &HostFile, site: &Site, name: &Name, labels: &Labels) -> Result<()> {
    let shown = site.config.display();
    let disagreements = [
        (site.listen.is_some_and(|listen| listen != file.listen()), "listen"),
        (site.advertise.as_ref().is_some_and(|address| *address != file.address()), "advertise"),
        (site.dial_out && !file.dial_out, "dial_out"),
        (site.state_dir.is_some() && site.state_dir()? != file.state_dir, "state_dir"),
    ];
    if let Some((_, key)) = disagreements.iter().find(|(disagrees, _)| *disagrees) {
        let flag = key.replace('_', "-");
        bail!(
            "{shown} exists and is kept, and --{flag} says otherwise: set `{key}` in that file, and leave the flag out"
        );
    }
    ensure!(
        file.is_nameless || file.name.as_ref() == Some(name),
        "{shown} is the file of {}, and the token is for {name}",
        file.title()
    );
    ensure!(
        file.labels.as_ref().is_none_or(|own| own == labels),
        "the `labels` in {shown} are not those of the token, {}: correct them, or leave them out",
        json!(labels)
    );
    Ok(())
}

pub struct Joined {
    pub identity: Arc<Identity>,
    /// Whether this host had joined already, so that nothing was done.
    pub is_repeat: bool,
}

/// Trades a token for an identity. A host's file that exists is kept, so a token for one host also renews and relabels.
pub async fn join(invitation: Invitation, name: Option<Name>, site: &Site, home: &Path) -> Result<Joined> {
    let (invited, trust) = (&invitation.credentials.signer.identity, &invitation.credentials.trust);
    let file =
        (invited.kind == Kind::Host && site.config.exists()).then(|| HostFile::load(&site.config)).transpose()?;
    let has_flags = site.listen.is_some() || site.advertise.is_some() || site.state_dir.is_some() || site.dial_out;
    ensure!(
        invited.kind == Kind::Host || !has_flags,
        "the token is for an operator, who has no address or state folder"
    );
    let name = name_for(invited, name, file.as_ref().and_then(|file| file.name.clone()))?;
    let dir = match &file {
        Some(file) => file.identity_dir(),
        None if invited.kind == Kind::Host => config::identity_dir(&site.state_dir()?),
        None => home.to_owned(),
    };
    let known = Credentials::exist_in(&dir).then(|| Credentials::load(&dir)).transpose()?;
    let is_renewal =
        |known: &Credentials| known.trust.certificate() == trust.certificate() && known.signer.identity.name == name;
    if let Some(known) = known.as_ref().filter(|known| is_renewal(known) && invited.is_for_many && file.is_some())
        && known.signer.identity.valid_at(clock::now()).is_ok()
    {
        return Ok(Joined { identity: known.signer.identity.clone(), is_repeat: true });
    }
    ensure!(
        clock::now() <= invited.not_after,
        "the token expired at {}: run `wvm invite` for another",
        invited.not_after
    );
    if let Some(file) = &file {
        check_file(file, site, &name, &invited.labels)?;
    }
    if let Some(other) = known.filter(|known| !is_renewal(known)) {
        bail!("{} holds another identity, that of {}: use another folder", dir.display(), other.signer.identity);
    }

    let key = Credentials::key_to_join(&dir)?;
    let link = Links::new(&invitation.credentials)?.to_address(&invitation.address).await;
    let link = link.map_err(|error| Trouble::Unreachable(error.to_string()))?;
    let request =
        Join { public_key: key.verifying_key().as_bytes()[..].into(), name: invited.is_for_many.then_some(name) };
    let joined = operator::call_over(&link, routes::JOIN.json(&request)).await?;
    let credentials =
        Credentials::new(key, &joined.certificate, trust.clone()).context("the fleet gave a wrong certificate")?;
    match (invited.kind, &file) {
        (Kind::Operator, _) => Operator::save(home, &credentials, joined.peers)?,
        (Kind::Host, Some(file)) => {
            // The file is the user's, and may list no peer yet. The credentials come last, since they end the join.
            write_private(&file.state_dir.join(config::SEEDS_FILE), &joined.peers.join("\n"))?;
            file.note_seen_at(joined.seen_at)?;
            credentials.save(&dir)?;
        }
        (Kind::Host, None) => {
            let mut reached_at = site.listen();
            if reached_at.ip().is_unspecified() {
                reached_at.set_ip(joined.seen_at);
            }
            let address = site.advertise.clone().unwrap_or(reached_at.to_string());
            site.settle(&credentials, (&address, &joined.peers), None, EXAMPLES)?;
        }
    }
    Ok(Joined { identity: credentials.signer.identity, is_repeat: false })
}
