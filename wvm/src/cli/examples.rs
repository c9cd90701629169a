//! The examples under each command's help. A test parses every one.

use wvm_types::text::join;

const EXAMPLES: &str = "\
demo --console
dev --dir /tmp/fleet --hosts 5 --detach
dev --dir /tmp/fleet --stop
init --config /etc/wvm/wvm.toml --state-dir /var/lib/wvm --name lb-1 --label role=lb
invite web-1 --label role=web
invite web-* --uses 50 --label role=web --expires 30d
invite sam --operator --role oncall
invite kim --operator --role viewer
join - --config /etc/wvm/wvm.toml --state-dir /var/lib/wvm
join - --name shop-7 --dial-out
tokens
tokens withdraw 3f9c0a7be215
label web-1 zone=b canary-
grants --on role=web
call exec.run:uptime --on role=web
call service.restart:nginx --on role=web --limit 2
serve --config /etc/wvm/wvm.toml --log-format json
hosts --json
console ./worklets
doctor
doctor --config /etc/wvm/wvm.toml
incidents --since 12h
incidents --needs-person
incidents show 5f0c2a91d3e7
incidents ack 5f0c2a91d3e7 --note restarted-by-hand
freeze --reason incident-112
freeze web-1 --lift
revoke web-1
revoke sam --operator
audit --host web-1
audit --export --since 30d
backup create /srv/backups/wvm-monday --config /etc/wvm/wvm.toml
pack suggest
pack allow nginx -s address=127.0.0.1:8080
pack add nginx disk --on role=web --shadow
new heal-api
new heal-api --program
new heal-api --lang python
build heal-api
check /etc/wvm/wvm.toml
test heal-api
plan heal-web -p host=web-1
run heal-web -p host=web-1 --dry-run
run oci://registry.example/ops/heal-web:1.2 -p host=web-1 --detach
rerun 06b16d0328961c75f562 --from repair
runs --name heal-web --unfinished
runs --status failed --host web-1 --since 12h
status 06b16d0328961c75f562 --wait
status 06b16d0328961c75f562 --output gather
cancel 06b16d0328961c75f562
approve 06b16d0328961c75f562 -p version=1.4
deny 06b16d0328961c75f562 --reason not-now
reroute 06b16d0328961c75f562 --redirect repair --on web-2
resolve 06b16d0328961c75f562 --retry
residents
send /services/db/watcher --data 7
messages /services/db
move /services/db/watcher db-2
copy /services/db/watcher db-3
checkpoint /services/db/watcher watcher.wvr
restore watcher.wvr
drain web-1
ls /services
bind /services/db/primary /hosts/db-2
unbind /services/db/primary
verify report.json
verify report.json --module heal-api
apply fleet --dry-run
apply fleet --prune
apply heal-web/gauge.toml
gauges remove web-down
probes sample web-down/health
silence web-down/down --for 2h --key web-1
graph
emit deploy.finished --data {} --host web-1
events --follow --type syslog
events --dead
schema add method-call
push heal-web oci://registry.example/ops/heal-web:1.2
pull oci://registry.example/ops/heal-web:1.2 heal-web
modules pin 79aa0560
generate completions bash
generate worklet-schema";

pub(super) fn add(command: clap::Command) -> clap::Command {
    let lines = EXAMPLES.lines().filter(|line| line.split(' ').next() == Some(command.get_name()));
    let quoted = |word: &str| if word.contains('*') { format!("'{word}'") } else { word.to_owned() };
    let text: String = lines.map(|line| format!("\n  wvm {}", join(line.split(' ').map(quoted), " "))).collect();
    command.after_help(format!("Examples:{text}"))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory as _, Parser as _};

    use super::EXAMPLES;
    use crate::cli::Cli;

    #[test]
    fn every_command_has_an_example_and_every_example_is_a_command() {
        let parse = |line: &str| {
            Cli::try_parse_from(["wvm"].into_iter().chain(line.split(' '))).err().map(|why| format!("{line}: {why}"))
        };
        assert_eq!(Vec::from_iter(EXAMPLES.lines().filter_map(parse)), [""; 0]);
        for command in Cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            assert!(EXAMPLES.lines().any(|line| line.split(' ').next() == Some(command.get_name())), "{command}");
        }
    }
}
