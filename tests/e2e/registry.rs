//! `push`, `pull` and references, with a real registry; and `modules`.

use std::{fs, process::Command};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, modules::new_module, servers::serve};

/// Gives its address too. `auth` is more of its file.
pub fn registry(fleet: &TestFleet, auth: &str) -> Option<(Guard, String)> {
    let (program, address, root) = (program(&["docker-registry"])?, free_port().unwrap(), fleet.path("registry"));
    let text = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {root:?}}}}}\nhttp: {{addr: '{address}'}}\n{auth}"
    );
    Some((
        serve(Command::new(program).arg("serve").arg(fleet.write("registry.yml", &text)), address),
        address.to_string(),
    ))
}

fn says(text: &str) -> String {
    format!("name = \"w\"\n[[step]]\nid = \"s\"\non = \"b\"\nrun = \"#echo\"\nwith = {{ text = \"{text}\" }}\n")
}

#[test]
fn a_worklet_runs_by_its_reference_and_a_tag_is_resolved_when_the_charter_is_signed() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((_registry, address)) = registry(&fleet, "") else { return };
    let (tag, module) = (format!("oci://{address}/team/w:1"), new_module(&fleet, 1));
    let push = |manifest: &str| {
        fleet.write("worklet.toml", manifest);
        fleet.wvm(&["push", ".", &tag, "--json"]).code(0).json()["reference"].as_str().unwrap().to_owned()
    };
    let first = push(&says("first"));
    assert_eq!(push(&says("first")), first);
    let accept = "Accept: application/vnd.oci.image.manifest.v1+json\r\n";
    let manifest: Value =
        serde_json::from_str(&http(&address, "GET /v2/team/w/manifests/1", accept, "").unwrap().1).unwrap();
    assert_eq!(
        [&manifest["config"]["mediaType"], &manifest["layers"][0]["mediaType"], &manifest["layers"][0]["digest"]],
        ["application/vnd.wasm.config.v0+json", "application/wasm", &format!("sha256:{module}")]
    );
    fleet.wvm(&["run", &tag]).code(0).says("first").says(&first);

    let rule = format!("[[rule]]\nid = \"r\"\nfrom = \"events\"\nwhen = \"event.type == 'go'\"\ndispatch = \"{tag}\"");
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"a\"\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    push(&says("second"));
    fleet.emit("a", "go", &json!({}));
    let dispatched = until("the rule's run", || fleet.runs().into_iter().find(|run| !run["cause"].is_null()));
    assert_eq!(fleet.finish(dispatched["id"].as_str().unwrap())["trail"][0]["output"]["text"], "first");
    fleet.wvm(&["run", &tag]).code(0).says("second");
    fleet.wvm(&["run", &first]).code(0).says("first");

    fleet.write(
        "other/worklet.toml",
        &format!("{}[[step]]\nid = \"c\"\nworklet = \"{tag}\"", says("own").replace("#echo", &format!("{tag}#echo"))),
    );
    fleet.wvm(&["run", "other"]).code(0).says("own");
    fleet.wvm(&["run", &format!("oci://{address}/team/w:2")]).code(2).says("manifest unknown");
    fleet.wvm(&["run", "oci://w:1"]).code(2).says("names no registry");
}

#[test]
fn children_and_bundles_come_back_as_they_were_pushed_with_the_users_docker_credentials() {
    let (fleet, Some(htpasswd)) = (TestFleet::of(&["a"], ""), program(&["htpasswd"])) else { return };
    let passwords = fleet.write("passwords", &wvm(Command::new(htpasswd).args(["-nbBC4", "ann", "secret"])).stdout);
    let Some((_registry, address)) =
        registry(&fleet, &format!("auth: {{htpasswd: {{realm: r, path: {passwords:?}}}}}"))
    else {
        return;
    };
    let with_docker = |args: &[&str]| wvm(fleet.command(args).env("DOCKER_CONFIG", fleet.path("docker")));
    let (worklet, bundle) = (format!("oci://{address}/w"), format!("oci://{address}/call:3"));
    fleet.write("src/parent/worklet.toml", "name = \"p\"\n[[step]]\nid = \"c\"\nworklet = \"../child\"");
    fleet.write("src/child/worklet.toml", &format!("name = \"c\"\n{}", note("child", "a")));
    with_docker(&["push", "src/parent", &worklet]).code(2).says("docker login");

    fleet.write(
        "docker/config.json",
        &json!({"auths": {&address: {"auth": BASE64_STANDARD.encode("ann:secret")}}}).to_string(),
    );
    with_docker(&["push", "src/parent", &worklet]).code(0);
    with_docker(&["pull", &worklet, "pulled"]).code(0).says("pulled/parent/worklet.toml");
    with_docker(&["pull", &worklet, "pulled"]).code(2).says("not empty");
    fleet.wvm(&["run", "pulled/parent"]).code(0);
    assert_eq!(fleet.read("a/data/log"), "child ");

    with_docker(&["push", in_repository("agents/examples/method-calls/call").to_str().unwrap(), &bundle]).code(0);
    with_docker(&["pull", &bundle, "call"]).code(0);
    let [by_reference, by_folder] =
        [&bundle, "call"].map(|it| with_docker(&["schema", "add", it, "--json"]).code(0).json());
    assert_eq!(by_reference, by_folder);
    with_docker(&["run", &bundle]).code(2).says("is not a worklet");
}

#[test]
fn a_host_asks_its_registry_for_a_module_that_no_host_has() {
    let mut fleet = TestFleet::empty();
    let Some((_registry, address)) = registry(&fleet, "") else { return };
    ["a", "b"].iter().for_each(|name| fleet.add(name, "fleet=test", GATE));
    let (config, repository) = (fleet.host("b").config.clone(), format!("oci://{address}/w"));
    fs::write(&config, format!("registries = \"{repository}\"\n{}", fs::read_to_string(&config).unwrap())).unwrap();
    fleet.start_all();
    let module = new_module(&fleet, 1);
    fleet.write("worklet.toml", &says("hi"));
    fleet.wvm(&["push", ".", &repository]).code(0);
    fleet.kill("b");
    let id = fleet.launch(&(gate("a") + &says("hi").replace("name = \"w\"", "")));
    fs::remove_file(fleet.path(&format!("a/state/modules/{module}"))).unwrap();
    fleet.start("b");
    fleet.write("a/data/go", "");
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
    assert!(fleet.log("b").contains(&format!("from={repository}")));
}

#[test]
fn modules_are_listed_pinned_across_a_restart_and_pruned_unless_in_use() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    let step = "[[step]]\nid = \"s\"\nrun = \"#echo\"\n";
    let [pinned, idle] = [1, 2].map(|mark| (new_module(&fleet, mark).to_string(), fleet.run(step, &[])).0);
    let used = (new_module(&fleet, 3).to_string(), fleet.launch(&(gate("a") + step))).0;
    let holders = |fleet: &TestFleet, digest: &str| -> Vec<Value> {
        let all = fleet.wvm(&["modules", "--json"]).code(0).json();
        let module = all["modules"].as_array().unwrap().iter().filter(|it| it["digest"] == digest);
        module.flat_map(|it| it["holders"].as_array().unwrap()).map(|it| it["host"].clone()).collect()
    };
    fleet.wvm(&["modules", "show", &pinned[..8]]).code(0).says("echo").says("KiB");
    fleet.wvm(&["modules", "pin", &pinned[..8], "--host", "b"]).code(0).says("b: pinned 1");
    fleet.kill("b");
    fleet.start("b");
    fleet.wvm(&["modules", "prune"]).code(0).says("a: removed 2");
    assert_eq!([&pinned, &idle, &used].map(|it| holders(&fleet, it)), [vec!["b"], vec![], vec!["a"]]);
    fleet.wvm(&["modules", "unpin", &pinned]).code(0);
    fleet.wvm(&["modules", "prune"]).code(0).says("b: removed 1");
    fleet.wvm(&["modules", "pin", &idle]).code(1).says("cannot be had");
    fleet.write("a/data/go", "");
}
