//! `wvm doctor`: the usual mistakes, each with what to do about it.

use std::{collections::BTreeSet, path::Path, time::Duration};

use futures_util::{StreamExt as _, stream};
use http::Method;
use serde::Serialize;
use tokio::net::TcpStream;
use wvm_fleet::{Credentials, Links, clock};
use wvm_gauges::Decree;
use wvm_types::{Span, Time, limits, text::join};

use crate::{
    config::HostFile,
    operator::Operator,
    protocol::{ByHost, Decrees, Gauges, Health, Host},
};

/// Renewal has then been failing for months.
const NEAR_ITS_END: Span = Span::days(90);
const SKEW: Span = Span::seconds(30);
const LITTLE_ROOM: u64 = 256 << 20;
const AT_ONCE: usize = 64;

#[derive(Serialize)]
pub struct Finding {
    /// A host, a gauge, an operator or `fleet`.
    pub about: String,
    pub problem: String,
    pub fix: String,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    fn add(&mut self, about: impl ToString, problem: impl ToString, fix: &str) {
        self.0.push(Finding { about: about.to_string(), problem: problem.to_string(), fix: fix.into() });
    }

    fn certificate(&mut self, holder: impl ToString, until: Time) {
        if until < clock::now() + NEAR_ITS_END {
            let fix = "it renews itself through a host with `authority` in its file: start one, or invite it again";
            self.add(holder, format!("its certificate ends at {until}"), fix);
        }
    }

    /// A host's own file, identity and ports. This needs no daemon and no operator.
    pub async fn of_host(&mut self, path: &Path) {
        let file = match HostFile::load(path) {
            Ok(file) => file,
            Err(why) => return self.add(path.display(), format!("{why:#}"), "correct the file"),
        };
        file.adapters.idle_grants(&file.grant).iter().for_each(|idle| self.add(&file.name, idle, "correct the grant"));
        if !tokio::time::timeout(Duration::from_secs(3), TcpStream::connect(file.address()))
            .await
            .is_ok_and(|it| it.is_ok())
        {
            let fix = "start the daemon, or correct `listen` and `advertise`";
            self.add(&file.name, format!("nothing answers at {}, where others look for it", file.address()), fix);
        }
        let credentials = match Credentials::load(&file.identity_dir()) {
            Ok(credentials) => credentials,
            Err(why) => {
                return self.add(
                    &file.name,
                    format!("{why:#}"),
                    "run this as the daemon's user, after `wvm init` or `wvm join`",
                );
            }
        };
        self.certificate(&file.name, credentials.signer.identity.not_after);
        for (links, peer) in
            Links::new(&credentials).iter().flat_map(|links| file.seeds().into_iter().map(move |it| (links, it)))
        {
            if let Err(why) = links.to_address(&peer).await {
                self.add(&file.name, format!("it cannot reach its peer {why}"), "start that host, or open its port");
            }
        }
    }

    /// Gives how many hosts there are.
    pub async fn of_fleet(&mut self, operator: &Operator) -> anyhow::Result<usize> {
        let (hosts, me) = (operator.hosts().await?.hosts, &operator.signer().identity);
        self.certificate(me, me.not_after);
        let ask = async |host: &Host| {
            let before = clock::now();
            (before, operator.request_at::<Health>(&host.address, Method::GET, "/v1/health/here").await, clock::now())
        };
        let (answers, mut silent): (Vec<_>, _) =
            (stream::iter(&hosts).map(ask).buffered(AT_ONCE).collect().await, Vec::new());
        let mut versions = BTreeSet::new();
        for (host, (before, health, after)) in hosts.iter().zip(answers) {
            self.certificate(&host.name, host.certificate_expires);
            match health {
                Ok(health) => {
                    self.clock(&health, (before, after));
                    versions.insert(self.health(health));
                }
                Err(why) => silent.push((host, why)),
            }
        }
        // An operator need not reach every host, as long as the others do.
        let mut relayed =
            if silent.is_empty() { Vec::new() } else { operator.get::<ByHost<Health>>("/v1/health").await?.hosts };
        for (host, why) in silent {
            match relayed.extract_if(.., |it| it.host == host.name).next() {
                Some(health) => drop(self.health(health)),
                None => self.add(
                    &host.name,
                    why.to_string().replace("no host could take the request", "it does not answer"),
                    "start its daemon and open its port; if it is gone for good, `wvm revoke` it",
                ),
            }
        }
        if versions.len() > 1 {
            self.add("fleet", format!("hosts run the versions {}", join(versions, ", ")), "finish the upgrade");
        }
        if hosts.iter().all(|host| !host.enrols || !host.alive) {
            self.add("fleet", "no host that is up can enrol or renew", "give one host `authority` in its file");
        }
        self.gauges(&operator.get("/v1/gauges").await?);
        for it in operator.get::<Decrees>("/v1/decrees").await?.decrees {
            if let Decree::Freeze { host, .. } = it.decree {
                let fix = "`wvm freeze --lift` when changes may go on";
                self.add(
                    host.map_or("fleet".into(), |it| it.to_string()),
                    format!("{} froze it at {}", it.by, it.at),
                    fix,
                );
            }
        }
        Ok(hosts.len())
    }

    fn clock(&mut self, health: &Health, (before, after): (Time, Time)) {
        for (off, way) in [(health.now.since(after), "ahead of"), (before.since(health.now), "behind")] {
            if off > SKEW {
                let fix = format!("run NTP on both: hosts refuse each other's work from {} apart", limits::CLOCK_SKEW);
                self.add(
                    &health.host,
                    format!("its clock is {} {way} this machine's", crate::cli::paint::span(off)),
                    &fix,
                );
            }
        }
    }

    /// Gives its version.
    fn health(&mut self, it: Health) -> String {
        it.unready.iter().for_each(|why| self.add(&it.host, format!("it takes no work: {why}"), "read its log"));
        for why in it.refused_reload.iter() {
            self.add(
                &it.host,
                format!("it runs on its earlier settings, since a reload was refused: {why}"),
                "`wvm check` its file, and reload",
            );
        }
        it.idle_grants.iter().for_each(|idle| self.add(&it.host, idle, "correct the grant in its file"));
        for (other, why) in &it.cannot_reach {
            self.add(
                &it.host,
                format!("it cannot reach {other}: {why}"),
                "open that port to every host, or correct `advertise`",
            );
        }
        if let Some(bytes) = it.free_bytes.filter(|bytes| *bytes < LITTLE_ROOM) {
            self.add(
                &it.host,
                format!("the disk of its state folder has {} free", bytesize::ByteSize(bytes)),
                "make room",
            );
        }
        it.version
    }

    fn gauges(&mut self, listed: &Gauges) {
        for gauge in &listed.gauges {
            let about = format!("gauge {}", gauge.name);
            if gauge.expires < clock::now() + Span::days(30) {
                self.add(&about, format!("it is signed until {}", gauge.expires), "`wvm apply` it again");
            }
            if gauge.hosts.is_empty() {
                self.add(&about, format!("no host that answers matches `{}`", gauge.on), "correct its `on`");
            }
            for (host, (id, probe)) in gauge.hosts.iter().flat_map(|here| here.probes.iter().map(|it| (&here.host, it)))
            {
                let blind = probe.unknown.iter().filter_map(|why| why.lines().next());
                blind.for_each(|why| {
                    self.add(
                        &about,
                        format!("probe {id} cannot run on {host}: {why}"),
                        "`wvm probes` has the whole reason",
                    )
                });
            }
        }
    }
}
