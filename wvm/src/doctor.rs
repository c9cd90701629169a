//! `wvm doctor`: the usual mistakes, each with what to do about it.

use std::{collections::BTreeSet, path::Path};

use futures_util::{StreamExt as _, stream};
use serde::Serialize;
use tokio::net::TcpStream;
use wvm_fleet::{Credentials, Links, clock};
use wvm_gauges::Directive;
use wvm_node::QUESTION;
use wvm_protocol::{GaugeStatus, Health, Host, HostGraph, IncidentQuery, Incidents, PartLoss, ProbeStatus, routes};
use wvm_types::{
    Name, Span, Time, limits,
    text::{clip, join},
};

use crate::{
    config::HostFile,
    operator::{Operator, Trouble, call_over, without_advice},
};

/// Renewal has then been failing for months.
const NEAR_ITS_END: Span = Span::days(90);
const SKEW: Span = Span::seconds(30);
const LITTLE_ROOM: u64 = 256 << 20;
/// A probe or a link is a finding once it has been behind for this long, or a probe by this many bytes.
const LONG_BEHIND: Span = Span::seconds(5);
const FAR_BEHIND: u64 = 8 << 20;
const LOSS_SHOWN: Span = Span::days(1);
const INCIDENTS_LISTED: usize = 20;
const AT_ONCE: usize = 64;
const ONE_WAY_FIX: &str = "if it is behind NAT, put `dial_out = true` in its file in place of `listen` and `advertise`, and \
                           restart it. Otherwise open its port, or correct `advertise`";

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
        for warning in file.warnings() {
            self.add(file.title(), warning, "correct the file");
        }
        let connecting = tokio::time::timeout(QUESTION, TcpStream::connect(file.address()));
        if !file.dial_out && !connecting.await.is_ok_and(|it| it.is_ok()) {
            let fix = "start the daemon, or correct `listen` and `advertise`";
            self.add(file.title(), format!("nothing answers at {}, where others look for it", file.address()), fix);
        }
        let credentials = match Credentials::load(&file.identity_dir()) {
            Ok(credentials) => credentials,
            Err(why) => {
                return self.add(
                    file.title(),
                    format!("{why:#}"),
                    "run this as the daemon's user, after `wvm init` or `wvm join`",
                );
            }
        };
        self.certificate(file.title(), credentials.signer.identity.not_after);
        for (links, peer) in
            Links::new(&credentials).iter().flat_map(|links| file.seeds().into_iter().map(move |it| (links, it)))
        {
            match links.to_address(&peer).await {
                Ok(link) => {
                    let health = call_over(&link, wvm_protocol::peer::HEALTH).await.ok();
                    if health.is_some_and(|it| it.one_way_callers.contains(&credentials.signer.identity.name)) {
                        self.one_way(&credentials.signer.identity.name, &link.peer.name);
                    }
                }
                Err(why) => {
                    self.add(
                        file.title(),
                        format!("it cannot reach its peer {why}"),
                        "start that host, or open its port",
                    );
                }
            }
        }
    }

    fn one_way(&mut self, caller: &Name, callee: &Name) {
        if !self.is_one_way(caller) {
            self.add(
                caller,
                format!("it can call {callee}, but cannot be called back, so runs never reach it"),
                ONE_WAY_FIX,
            );
        }
    }

    fn is_one_way(&self, host: &Name) -> bool {
        self.0.iter().any(|finding| finding.about == host.as_str() && finding.fix == ONE_WAY_FIX)
    }

    /// Gives how many hosts there are.
    pub async fn of_fleet(&mut self, operator: &Operator) -> anyhow::Result<usize> {
        let (hosts, me) = (operator.hosts().await?.hosts, &operator.signer().identity);
        self.certificate(me, me.not_after);
        let ask = async |host: &Host| {
            let before = clock::now();
            (before, operator.call_at(&host.address, routes::HEALTH_HERE).await, clock::now())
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
        let mut relayed = if silent.is_empty() { Vec::new() } else { operator.call(routes::HEALTH).await?.hosts };
        for (host, why) in silent {
            match relayed.extract_if(.., |it| it.host == host.name).next() {
                Some(health) => drop(self.health(health)),
                None if self.is_one_way(&host.name) => {}
                None => self.add(
                    &host.name,
                    why.to_string().replace("no host could take the request", "it does not answer"),
                    match host.dial_out {
                        true => "start its daemon, or read in its log why it has no relay; if it is gone for good, `wvm revoke` it",
                        false => "start its daemon and open its port; if it is gone for good, `wvm revoke` it",
                    },
                ),
            }
        }
        if versions.len() > 1 {
            self.add("fleet", format!("hosts run the versions {}", join(versions, ", ")), "finish the upgrade");
        }
        if hosts.iter().all(|host| !host.enrols || !host.alive) {
            self.add("fleet", "no host that is up can enrol or renew", "give one host `authority` in its file");
        }
        let query = IncidentQuery { needs_person: true, limit: Some(INCIDENTS_LISTED), ..IncidentQuery::default() };
        match operator.call(routes::INCIDENTS.query(&query)).await {
            Ok(page) => self.incidents(&page),
            Err(why) => self.add(
                "fleet",
                format!("its incidents cannot be listed: {why}"),
                "ask `--via` a host of this version",
            ),
        }
        for gauge in operator.call(routes::GAUGES).await?.gauges {
            self.gauge(&gauge);
        }
        self.denials(operator, &hosts).await?;
        for graph in operator.call(routes::GRAPH).await?.hosts {
            self.links(&graph);
        }
        for it in operator.call(routes::DIRECTIVES).await?.directives {
            if let Directive::Freeze { host, reason } = it.directive {
                let named = host.as_ref().map(|host| format!(" {host}")).unwrap_or_default();
                let why = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                self.add(
                    host.map_or("fleet".into(), |it| it.to_string()),
                    format!("{} froze it at {}{why}", it.by, it.at),
                    &format!("`wvm freeze{named} --lift` when changes may go on"),
                );
            }
        }
        Ok(hosts.len())
    }

    async fn denials(&mut self, operator: &Operator, hosts: &[Host]) -> anyhow::Result<()> {
        let applied = match operator.applied().await {
            // That the host is of release 0.1 is a finding already, since it lists no incidents either.
            Err(why) if why.downcast_ref().is_some_and(Trouble::is_not_found) => return Ok(()),
            applied => applied?,
        };
        for denial in operator.denials_of_gauges(&applied, hosts).await?.denials {
            let fix = "define and grant it in those hosts' files or in a policy; `wvm grants` shows what they allow";
            self.add(&denial.subject, denial.describe(), fix);
        }
        Ok(())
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
        for policy in &it.policies {
            if let Some(why) = &policy.problem {
                let problem = format!("the latest version of policy {} is not in force: {why}", policy.name);
                self.add(&it.host, problem, "correct the policy or have it signed, and `wvm apply` it");
            }
        }
        for caller in &it.one_way_callers {
            self.one_way(caller, &it.host);
        }
        for (other, why) in it.cannot_reach.iter().filter(|(other, _)| !it.one_way_callers.contains(other)) {
            self.add(
                &it.host,
                format!("it cannot reach {other}: {why}"),
                "open that port to every host, or correct `advertise`",
            );
        }
        for loss in &it.journal_losses {
            let (of_run, fix) = match loss.run {
                Some(run) => {
                    (format!(" of run {run}"), "look at it with `wvm status`, and `wvm resolve` it if it is in doubt")
                }
                None => (
                    String::new(),
                    "look for runs in doubt with `wvm runs`, read the daemon's log for what it had done",
                ),
            };
            let problem = format!("its journal lost data{of_run}, noticed at {}: {}", loss.at, loss.reason);
            self.add(&it.host, problem, &format!("{fix}, and check the host's disk. This clears after a week"));
        }
        if let more @ 1.. = (it.journal_loss_count as usize).saturating_sub(it.journal_losses.len()) {
            self.add(&it.host, format!("its journal has {more} more losses"), "read its log");
        }
        let fix = "`wvm status` says what it waits for. If that host will not come back, `wvm resolve` it";
        for about in it.runs_in_doubt.iter().map(|run| format!("run {run}")) {
            // While a run's origin is down, each host that passed it on reports it.
            if self.0.iter().all(|finding| finding.about != about) {
                self.add(about, "it is in doubt", fix);
            }
        }
        if let more @ 1.. = it.in_doubt_count.saturating_sub(it.runs_in_doubt.len()) {
            self.add(&it.host, format!("it knows of {more} more runs in doubt"), "`wvm runs --unfinished` lists them");
        }
        if let Some(copy) = it.copy.as_ref().filter(|copy| is_recent(Some(copy.at))) {
            self.add(
                &it.host,
                format!("a copy of it, with its name and key, was started at {} and stopped at {}", copy.address, copy.at),
                "remove the state folder there. If you did not make the copy, `wvm revoke` the host and invite it again. This clears after a day",
            );
        }
        for dropped in it.dropped_datagrams.iter().filter(|dropped| is_recent(dropped.noticed)) {
            self.add(
                &it.host,
                format!("{} datagrams for {} were dropped while the host was behind", dropped.count, dropped.listener),
                "send over TCP, or raise `net.core.rmem_default`. This clears after a day",
            );
        }
        if let Some(bytes) = it.free_bytes.filter(|bytes| *bytes < LITTLE_ROOM) {
            self.add(
                &it.host,
                format!("the disk of its state folder has {} free", bytesize::ByteSize(bytes)),
                "make room. Once it is full, rules bring only a few runs here",
            );
        }
        it.version
    }

    fn incidents(&mut self, page: &Incidents) {
        for incident in &page.incidents {
            let Some(need) = incident.needs.first() else { continue };
            // A run in doubt is a finding by itself, from before it is an incident.
            let is_listed = |finding: &Finding| finding.about == format!("run {}", join(need.run, ""));
            if incident.needs.len() == 1 && self.0.iter().any(is_listed) {
                continue;
            }
            let fix = format!("`{}`, or `wvm incidents ack {}` if it is in hand", need.command, incident.id);
            self.add(
                format!("incident {}", incident.id),
                format!("it needs a person: {}; {}", incident.summary, need.text),
                &fix,
            );
        }
        if let more @ 1.. = page.summary.count.saturating_sub(page.incidents.len()) {
            self.add(
                "fleet",
                format!("{more} more incidents need a person"),
                "`wvm incidents --needs-person` lists them",
            );
        }
    }

    pub fn gauge(&mut self, gauge: &GaugeStatus) {
        let about = format!("gauge {}", gauge.name);
        if gauge.expires < clock::now() + Span::days(30) {
            self.add(&about, format!("it is signed until {}", gauge.expires), "`wvm apply` it again");
        }
        if gauge.hosts.is_empty() {
            self.add(&about, format!("no host that answers matches `{}`", gauge.on), "correct its `on`");
        }
        for here in &gauge.hosts {
            for (id, probe) in &here.probes {
                self.probe(&about, &here.host, id, probe);
            }
            for why in &here.unwired {
                self.add(&about, format!("on {}, {why}", here.host), "correct the gauge, and apply it again");
            }
            for loss in &here.losses {
                self.loss(&about, &here.host, loss);
            }
        }
    }

    fn probe(&mut self, about: &str, host: &Name, id: &Name, probe: &ProbeStatus) {
        if let Some(why) = probe.unknown.as_deref().map(without_advice) {
            self.add(about, format!("probe {id} cannot run on {host}: {why}"), "`wvm probes` has the whole reason");
        }
        if probe.switched_off {
            self.add(
                about,
                format!("probe {id} is turned off on {host}, until someone turns it on"),
                "`wvm probes activate` it",
            );
        }
        let is_far_behind = probe.lag_bytes >= FAR_BEHIND
            || probe.behind_since.is_some_and(|since| clock::now().since(since) >= LONG_BEHIND);
        let findings = [
            (
                probe.describe_lag().filter(|_| is_far_behind),
                "log less, or give the gauge less to do for each line, before rotation deletes what is unread",
            ),
            (
                probe.describe_losses().filter(|_| is_recent(probe.lost.last)),
                "for a gap, keep an old log uncompressed (`delaycompress`) or sample more often; for a cut, log shorter lines. This clears after a day",
            ),
            (
                probe.describe_skipped(),
                "narrow the `pattern`, or mend the cause: a permission, or a link that leaves the root",
            ),
        ];
        for (problem, fix) in findings {
            if let Some(problem) = problem {
                self.add(about, format!("probe {id} on {host} {problem}"), fix);
            }
        }
    }

    fn loss(&mut self, about: &str, host: &Name, loss: &PartLoss) {
        let PartLoss { part, set_aside, dropped, .. } = loss;
        let reason = clip(&loss.reason, 300);
        if loss.sets_aside_all {
            let problem =
                format!("{part} on {host} sets aside all that it gets ({set_aside}), the last because {reason}");
            self.add(about, problem, "correct the gauge or what it reads, and apply it again");
        // A rule is often given events that it is not about, and that its condition cannot be evaluated on.
        } else if is_recent(loss.last) && (!loss.is_a_rule || *dropped > 0) {
            let problem = format!(
                "{part} on {host} has lost events or keys ({}), the last because {reason}",
                set_aside + dropped
            );
            self.add(about, problem, "`wvm graph` shows each operator's figures. This clears after a day");
        }
    }

    fn links(&mut self, graph: &HostGraph) {
        for (to, link) in &graph.links {
            let is_stuck = link.stuck_since.is_some_and(|since| clock::now().since(since) >= LONG_BEHIND);
            if let Some(why) = link.error.as_ref().filter(|_| is_stuck) {
                let problem = format!("its link to {to} is stuck, with {} events waiting: {why}", link.waiting);
                self.add(&graph.host, problem, "start that host or the broker, or open the port");
            } else if let Some(why) = &link.broker_error {
                let problem = format!("its link to {to} through the broker is stuck, so events go directly: {why}");
                self.add(&graph.host, problem, "start the NATS server that has the fleet's stream");
            }
            if link.dropped > 0 {
                let problem = format!("it has dropped {} events for {to}, since too many were waiting", link.dropped);
                self.add(&graph.host, problem, "mend that link. The count starts again with the daemon");
            }
        }
    }
}

fn is_recent(loss: Option<Time>) -> bool {
    loss.is_some_and(|time| clock::now().since(time) < LOSS_SHOWN)
}
