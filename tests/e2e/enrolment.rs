//! `init`, `invite` and `join`, as on real machines but in one folder.

use std::{os::unix::fs::PermissionsExt as _, path::Path, process::Command};

use serde_json::json;
use wvm::local::free_port;
use wvm_fleet::{Enrolment, Links, clock};
use wvm_types::Span;

use crate::harness::*;

fn as_operator(dir: &Path, home: &str, line: &str) -> Output {
    wvm(Command::new(WVM).args(line.split(' ')).current_dir(dir).env("WVM_HOME", home))
}

pub fn serve(dir: &Path, config: &str) -> Guard {
    Guard::spawn(Command::new(WVM).args(["serve", "--config", config]).current_dir(dir))
}

#[test]
fn a_fleet_is_founded_and_joined_with_tokens_that_work_once() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, [first, second]) = (dir.path(), [1, 2].map(|_| free_port().unwrap()));
    let admin = |line: &str| as_operator(dir, "admin", line);
    let init = format!("init --config lb/wvm.toml --name lb-1 --label role=lb --listen {first}");
    admin(&init).code(0);
    admin(&init).code(2).says("exists already");
    let _lb = serve(dir, "lb/wvm.toml");
    wait_for("the first host", || admin("hosts").status == Some(0));

    let token = admin("invite web-1 --label role=web").code(0).stdout.trim().to_owned();
    admin(&format!("join {} --config web/wvm.toml", &token[..token.len() - 9])).code(2).says("not a whole token");
    admin(&format!("join {token} --config web/wvm.toml --listen {second}")).code(0);
    admin(&format!("join {token} --config thief/wvm.toml")).code(2).says("has been used");
    assert_eq!(std::fs::metadata(dir.join("web/state/identity/key.pem")).unwrap().permissions().mode() & 0o077, 0);
    let web = serve(dir, "web/wvm.toml");
    let web_1 = || admin("hosts --json").json()["hosts"][1].clone();
    wait_for("the second host", || web_1()["alive"] == true);
    assert_eq!(web_1()["labels"], json!({"role": "web"}));

    let token = admin("invite sam --operator --role oncall").code(0).stdout.trim().to_owned();
    let sam = |line: &str| as_operator(dir, "sam", line);
    sam(&format!("join {token}")).code(0);
    sam("invite more").code(2).says("takes the role `admin`");
    std::fs::write(
        dir.join("worklet.toml"),
        "name = \"w\"\n[[step]]\nid = \"s\"\non = \"role=web\"\ncall = \"host.facts\"",
    )
    .unwrap();
    sam("run .").code(1).says("to = \"role:oncall\"");

    drop(web);
    wait_for("gossip to notice", || web_1()["alive"] == false);
    let file = dir.join("web/wvm.toml");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("\"web\"", "\"db\"")).unwrap();
    admin("serve --config web/wvm.toml").code(2).says("Labels are certified");
    admin(&format!("join {} --config web/wvm.toml", admin("invite web-1 --label role=db").stdout.trim())).code(0);
    let _web = serve(dir, "web/wvm.toml");
    wait_for("the new label", || web_1()["alive"] == true && web_1()["labels"]["role"] == "db");
}

#[test]
fn a_token_expires_pins_its_fleet_and_is_good_for_nothing_but_joining() {
    let (fleet, other) = (TestFleet::of(&["a"], ""), TestFleet::empty());
    let (who, address) = (Enrolment::host("new".parse().unwrap(), Default::default()), &fleet.host("a").address);
    let invite = |from: &TestFleet, ago: Span| {
        from.fleet.authority().unwrap().invite(&who, address.clone(), clock::now() - ago, Span::minutes(1)).unwrap()
    };
    let (expired, fresh) = (invite(&fleet, Span::minutes(2)), invite(&fleet, Span::ZERO));
    fleet.wvm(&["join", &expired.to_string()]).code(2).says("the token expired at");
    fleet.wvm(&["join", &invite(&other, Span::ZERO).to_string()]).code(3).says("certificate");
    fleet.runtime.block_on(async {
        assert!(Links::new(&expired.credentials).unwrap().to_address(address).await.is_err());
        let link = Links::new(&fresh.credentials).unwrap().to_address(address).await.unwrap();
        for path in ["/v1/hosts", "/peer/v1/runs"] {
            assert_eq!(
                link.request(http::Method::GET, path, Default::default(), Span::minutes(1).duration())
                    .await
                    .unwrap()
                    .status,
                403
            );
        }
    });
}
