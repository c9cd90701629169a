//! The list of commands in `wvm --help`, by task.

use std::fmt::Write as _;

use super::paint::bold;

const GROUPS: [(&str, &str); 8] = [
    ("Every day", "incidents doctor console hosts call apply run runs status"),
    ("Step in", "approve deny cancel rerun resolve reroute silence freeze"),
    ("Watch", "gauges probes events emit graph audit verify"),
    ("Write", "new check test plan build schema generate"),
    ("Set up a fleet", "demo dev init invite join pack serve"),
    ("Look after a fleet", "grants label tokens revoke drain backup"),
    ("Residents and names", "residents send messages move copy checkpoint restore ls bind unbind"),
    ("Modules", "push pull modules"),
];

pub(super) fn add(command: clap::Command) -> clap::Command {
    let mut list = String::new();
    for (title, names) in GROUPS {
        let _ = writeln!(list, "{}", bold(format_args!("{title}:")));
        for it in names.split(' ').filter_map(|name| command.find_subcommand(name)) {
            let about = it.get_about().map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(list, "  {:<11} {about}", it.get_name());
        }
        list.push('\n');
    }
    let options = bold("Options:");
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}{options}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory as _;

    use super::GROUPS;
    use crate::cli::Cli;

    #[test]
    fn every_command_is_in_one_group() {
        let cli = Cli::command();
        let mut commands = Vec::from_iter(cli.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name()));
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
        commands.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, commands);
    }
}
