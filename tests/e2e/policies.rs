//! Signed policies, and the bounds that hosts keep them within.

use crate::harness::*;

const DELEGATION: &str = "[policy]\nsigners = 'role:platform'\nallow = ['exec.run:*', 'files.*:*']\nprograms = ['/bin/echo']\nroots = ['.']\n";

fn write_policy(fleet: &TestFleet, rest: &str) {
    fleet.write("fleet/policy.toml", &format!("name = 'say'\non = '*'\n{rest}"));
}

fn says(word: &str) -> String {
    format!(
        "adapters.exec.commands.say.argv = ['/bin/echo', '{word}']\ngrant = [{{ to = 'role:oncall', allow = ['exec.run:say'] }}]"
    )
}

const CALL: [&str; 4] = ["call", "exec.run:say", "--on", "a"];

#[test]
fn a_host_takes_a_policy_only_from_its_signers_and_within_its_bounds_and_audits_it() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", DELEGATION);
    fleet.start_all();
    {
        let (sam, kim) = (person(&fleet, "sam", "platform"), person(&fleet, "kim", "oncall"));
        kim(&CALL).code(1).says("has no `say` under [adapters.exec.commands]");
        write_policy(&fleet, &says("one"));
        kim(&["apply", "fleet"]).code(1).says("kim signed it, and this host delegates to role:platform");
        kim(&CALL).code(1);
        sam(&["apply", "fleet"]).code(0);
        kim(&CALL).code(0).says("one");
        kim(&["grants"]).code(0).says("exec.run:say").says("say, signed by sam");
        fleet.wvm(&["audit"]).code(0).says("policy.apply:say");

        let own = fleet.path("a").display().to_string();
        for (policy, why) in [
            (
                "adapters.exec.commands.say.argv = ['/bin/sh']".to_owned(),
                "the program /bin/sh is not within `programs`",
            ),
            ("grant = [{ to = 'role:oncall', allow = ['*'] }]".into(), "not within `allow`"),
            (format!("adapters.files.roots.keys = '{own}/state/identity'"), "which no policy may"),
            (format!("adapters.files.roots.all = '{own}'"), "which no policy may"),
            (format!("adapters.files.roots.data = '{own}/other'"), "policy say"),
        ] {
            write_policy(&fleet, &policy);
            sam(&["apply", "fleet"]).code(1).says("policy say stays as it was on a").says(why);
            kim(&CALL).code(0).says("one");
        }
        fleet.wvm(&["doctor"]).code(1).says("policy say is not in force");
        write_policy(&fleet, "[policy]\nsigners = 'role:oncall'");
        sam(&["apply", "fleet"]).code(2).says("`policy`");
    }

    fleet.kill("a");
    fleet.start("a");
    fleet.wvm(&CALL).code(0).says("one");
    assert!(fleet.reload("a", |file| file.replace(DELEGATION, "")));
    fleet.wvm(&CALL).code(1);
    fleet.wvm(&["audit"]).code(0).says("policy.withdraw:say");
}

#[test]
fn a_quorum_is_needed_for_each_version_and_for_a_withdrawal_and_a_revoked_signer_no_longer_counts() {
    let fleet = TestFleet::of(&["a"], &format!("{DELEGATION}quorum = 2\n"));
    let (sam, lee) = (person(&fleet, "sam", "platform"), person(&fleet, "lee", "platform"));
    let apply = ["apply", "fleet", "--prune"];
    write_policy(&fleet, &says("one"));
    sam(&apply).code(1).says("it takes 2 signers here, and so far has sam");
    sam(&apply).code(1).says("1 unchanged");
    fleet.wvm(&CALL).code(1);
    lee(&apply).code(0);
    fleet.wvm(&["apply", "fleet", "--dry-run"]).code(0);

    // The second change goes back to a text that both have signed before.
    for (before, after) in [("one", "two"), ("two", "one")] {
        write_policy(&fleet, &says(after));
        sam(&apply).code(1);
        fleet.wvm(&CALL).code(0).says(before);
        lee(&apply).code(0);
        fleet.wvm(&CALL).code(0).says(after);
    }

    std::fs::remove_file(fleet.path("fleet/policy.toml")).unwrap();
    sam(&apply).code(1).says("it takes 2 signers");
    fleet.wvm(&CALL).code(0);
    lee(&apply).code(0).says("1 removed");
    fleet.wvm(&CALL).code(1);

    write_policy(&fleet, &says("three"));
    sam(&apply).code(1);
    lee(&apply).code(0);
    fleet.wvm(&["revoke", "lee", "--operator"]).code(0);
    fleet.wvm(&CALL).code(1);
}

#[test]
fn both_signers_count_although_the_host_was_away_when_they_signed() {
    let mut fleet = TestFleet::of(&["hub"], "");
    fleet.add("a", "role=web", &format!("{DELEGATION}quorum = 2\n"));
    for name in ["sam", "lee"] {
        drop(person(&fleet, name, "platform"));
    }
    let apply = |fleet: &TestFleet| {
        for name in ["sam", "lee"] {
            wvm(fleet.command(&["apply", "fleet", "--prune"]).env("WVM_HOME", fleet.path(name))).code(0);
        }
    };
    fleet.write("fleet/policy.toml", &format!("name = 'say'\non = 'role=web'\n{}", says("one")));
    apply(&fleet);
    fleet.start("a");
    wait_for("the policy", || fleet.wvm(&CALL).status == Some(0));
    fleet.kill("a");
    std::fs::remove_file(fleet.path("fleet/policy.toml")).unwrap();
    apply(&fleet);
    fleet.start("a");
    wait_for("its withdrawal", || fleet.wvm(&CALL).stdout.contains("has no `say`"));
}
