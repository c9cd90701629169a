//! What a host does with envelopes that are wrong. The test plays a member of the fleet, with that member's own key.

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};
use wvm_author::{GaugeFiles, Own, Worklet};
use wvm_fleet::{Credentials, LinkError, Links, clock};
use wvm_gauges::Deployment;
use wvm_protocol::witness::{Proposal, with_header};
use wvm_types::{Blob, Digest, Event, Object, Selector, Signed, Signer, Span, Time, limits};
use wvm_worklet::{
    Candidate, Cause, Charter, Decision, Entry, Launch, Mandate, Verifier, World, wire::Envelope, witness::Promise,
};

use crate::harness::*;

/// Host `m`, whose daemon has been killed, sending to host `a`.
struct Member {
    fleet: TestFleet,
    me: Credentials,
    operator: Signer,
    now: Time,
}

impl World for Member {
    fn locate(&self, query: &wvm_types::Query) -> Result<Vec<wvm_types::Name>, String> {
        Err(format!("there is no {query}"))
    }

    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.me.signer
    }

    fn facts(&self) -> Value {
        Value::Null
    }

    fn members(&self, _: &Selector) -> Vec<Candidate> {
        Vec::new()
    }
}

impl Member {
    fn new() -> Self {
        let fleet = TestFleet::of(&["a", "m"], "");
        fleet.kill("m");
        fleet.write(
            "worklet.toml",
            &format!(
                "name = \"w\"\nparams = {{ n = {{ type = \"int\", max = 5, default = 1 }} }}\n{}",
                note("go", "a")
            ),
        );
        Self::of(fleet)
    }

    fn of(fleet: TestFleet) -> Self {
        let [me, operator] = ["m/state/identity", "operator"].map(|dir| Credentials::load(&fleet.path(dir)).unwrap());
        Self { fleet, me, operator: operator.signer, now: clock::now() }
    }

    fn charter(&self) -> Charter {
        let mandate = Mandate::Once {
            id: Digest::of(&rand::random::<[u8; 8]>()).into(),
            origin: "m".parse().unwrap(),
            dry_run: false,
        };
        Worklet::load(&self.fleet.fleet.dir, Own::Skip).unwrap().charter(Object::new(), self.now, mandate)
    }

    /// An envelope that this member signs, whatever the charter says.
    fn seal(&self, charter: Signed, cause: Option<Cause>) -> Envelope {
        let launch = Launch {
            parent: None,
            charter: charter.digest(),
            at: self.now,
            cause,
            bound: Default::default(),
            witnesses: Vec::new(),
            certificates: Vec::new(),
            next: vec!["a".parse().unwrap()],
        };
        Envelope { launch: self.me.signer.sign(&launch), charter, trail: Vec::new(), state: b"{}"[..].into() }
    }

    fn envelope(&self) -> Envelope {
        Verifier::new(self.me.trust.clone())
            .launch(self.operator.sign(&self.charter()), None, self)
            .unwrap()
            .envelope()
            .clone()
    }

    fn request(&self, who: &Credentials, method: Method, path: &str, body: Vec<u8>) -> Result<(u16, Value), LinkError> {
        self.fleet.runtime.block_on(async {
            let link = Links::new(who).unwrap().to_address(&self.fleet.host("a").address).await?;
            let reply = link.request(method, path, Bytes::from(body), Duration::from_secs(60)).await?;
            Ok((reply.status.as_u16(), serde_json::from_slice(&reply.body).unwrap_or_default()))
        })
    }

    /// Signs the last entry of a trail again, after an edit.
    fn forge(&self, envelope: &Envelope, edit: impl FnOnce(&mut Entry)) -> Envelope {
        let mut forged = envelope.clone();
        let mut entry: Entry = serde_json::from_slice(&forged.trail.pop().unwrap().body).unwrap();
        edit(&mut entry);
        forged.trail.push(self.me.signer.sign(&entry));
        forged
    }

    fn send(&self, bytes: Vec<u8>) -> (u16, Value) {
        self.request(&self.me, Method::POST, "/peer/v1/envelopes", bytes).unwrap()
    }

    #[track_caller]
    fn refused(&self, bytes: Vec<u8>, reason: &str, message: &str) {
        let (status, problem) = self.send(bytes);
        assert_eq!((status, &problem["reason"]), (422, &json!(reason)), "{problem}");
        has(&problem["error"], message);
        let logs_it =
            |line: &str| line.contains("refused a worklet") && line.contains(message) && line.contains("from=m");
        assert!(self.fleet.log("a").lines().any(logs_it), "{message:?} was not logged");
    }

    /// The daemon carries on, and has run exactly this many steps.
    fn assert_ran(&self, count: usize) {
        wait_for("the accepted runs", || self.fleet.runs().iter().all(|run| run["status"] == "succeeded"));
        assert_eq!((self.fleet.runs().len(), self.fleet.read("a/data/log")), (count, "go ".repeat(count)));
    }
}

#[test]
fn forged_altered_truncated_and_oversized_envelopes_are_refused_with_their_reasons() {
    let member = Member::new();
    let good = member.envelope();
    let stranger = TestFleet::empty();
    stranger.fleet.authority().unwrap();
    let stranger = Credentials::load(&stranger.fleet.home()).unwrap().signer;
    member.refused(member.seal(stranger.sign(&member.charter()), None).encode(), "forged", "not issued by this fleet");
    member.refused(
        member.seal(member.me.signer.sign(&member.charter()), None).encode(),
        "unauthorized",
        "only an enrolled operator",
    );

    let body = String::from_utf8_lossy(&good.charter.body).replace("data/log", "data/gol").into_bytes().into();
    member.refused(
        member.seal(Signed { body, ..good.charter.clone() }, None).encode(),
        "forged",
        "does not match its signature",
    );
    member.refused(Envelope { state: br#"{"x":1}"#[..].into(), ..good.clone() }.encode(), "forged", "the state");
    member.refused(
        Envelope { charter: member.envelope().charter, ..good.clone() }.encode(),
        "forged",
        "another charter",
    );

    let bytes = good.encode();
    member.refused(bytes[..bytes.len() / 2].to_vec(), "malformed", "truncated");
    member.refused([b"WVM\x09", &bytes[4..]].concat(), "version", "upgrade");
    member.refused(vec![0; limits::ENVELOPE_BYTES + 1], "too-large", "over the limit of 24 MiB");

    let mut anothers = member.charter();
    anothers.mandate = Mandate::Once { id: Digest::of(b"").into(), origin: "a".parse().unwrap(), dry_run: false };
    member.refused(member.seal(member.operator.sign(&anothers), None).encode(), "unauthorized", "launch");

    assert_eq!(member.send(bytes).0, 200);
    member.assert_ran(1);
}

#[test]
fn a_takeover_needs_a_majoritys_own_promises_and_fences_off_the_epoch_before() {
    let fleet = TestFleet::of(&["a", "m", "c"], "");
    let witnesses = "witnesses = ['a', 'm', 'c']\ntakeover_after = '1s'\n";
    let steps = note("one", "m") + "jacket.wake = 'never'\non_failure = { lost = 'continue' }\n" + &note("two", "a");
    let id = fleet.launch(&[witnesses, &steps].concat());
    fleet.await_waiting(&id, "never");
    fleet.kill("m");
    let receipt = fleet.finish(&id)["receipt"].take();
    let member = Member::of(fleet);
    let run = Verifier::new(member.me.trust.clone()).open(&serde_json::from_value::<Blob>(receipt).unwrap()).unwrap();
    let launched = Envelope { trail: Vec::new(), ..run.envelope().clone() };

    let mark = Proposal { mark: Some(vec!["files.append:data/log".parse().unwrap()]) };
    let body = with_header(&mark, &launched.encode()).to_vec();
    let (status, problem) = member.request(&member.me, Method::POST, "/peer/v1/witness/acceptances", body).unwrap();
    assert_eq!((status, &problem["reason"]), (422, &json!("superseded")), "{problem}");
    assert!(member.fleet.log("a").contains("refused the mark of a change: epoch 0 is over"));

    let mut takeover: Entry = serde_json::from_slice(&run.envelope().trail[0].body).unwrap();
    takeover.record.host = Some("m".parse().unwrap());
    let real = takeover.signatures.clone();
    let mut promise: Promise = serde_json::from_slice(&real[0].body).unwrap();
    promise.taker = "m".parse().unwrap();
    promise.incarnation = run.witnesses().iter().find(|it| it.host == promise.taker).unwrap().incarnation;
    let own = member.me.signer.sign(&promise);
    let forged = Signed { body: own.body.clone(), ..real[0].clone() };
    for (signatures, reason, message) in [
        (vec![own.clone(), own.clone()], "unauthorized", "needs the promises of 2 witnesses, and has 1"),
        (vec![own, forged], "forged", "does not match its signature"),
        (real, "unauthorized", "did not promise the run to m"),
    ] {
        let entry = member.me.signer.sign(&Entry { signatures, ..takeover.clone() });
        member.refused(Envelope { trail: vec![entry], ..launched.clone() }.encode(), reason, message);
    }
}

#[test]
fn a_member_cannot_sign_its_way_past_another_hosts_step() {
    let member = Member::new();
    let steps = [note("mine", "m"), note("theirs", "other"), note("go", "a")].concat();
    member.fleet.write("worklet.toml", &format!("name = \"w\"\n{steps}"));
    let with_entries = |calls: Value, outcome: &str| {
        let mut envelope = member.envelope();
        let mut previous = envelope.launch.digest();
        for (step, host, outcome, calls, next) in
            [("mine", "m", "ok", calls, "other"), ("theirs", "other", outcome, json!([]), "a")]
        {
            let record = json!({"step": step, "host": host, "outcome": outcome, "output": null, "started": member.now, "ended": member.now, "attempts": 0, "calls": calls});
            let entry = json!({"previous": previous, "record": record, "state": Digest::of(b"{}"), "next": [next]});
            let signed = member.me.signer.sign(&serde_json::from_value::<Entry>(entry).unwrap());
            previous = Digest::of_parts(&[previous.as_bytes(), signed.digest().as_bytes()]);
            envelope.trail.push(signed);
        }
        envelope.encode()
    };
    for outcome in ["ok", "skipped"] {
        member.refused(with_entries(json!([]), outcome), "unauthorized", "step `theirs` is not for m");
    }
    let withheld =
        json!([{"capability": "files.append:data/log", "effect": "change", "result": "withheld", "count": 1}]);
    member.refused(with_entries(withheld, "skipped"), "unauthorized", "no dry run");
    member.assert_ran(0);
}

#[test]
fn the_host_of_a_step_checks_its_guard_and_its_approval_for_itself() {
    let member = Member::new();
    for (key, control, why) in [
        ("approval = { role = \"dev\" }", "approval", "without the approval"),
        ("if = \"1 > 2\"", "guard", "against its conditions"),
    ] {
        member.fleet.write("worklet.toml", &format!("name = \"w\"\n{}{key}", note("go", "a")));
        let mut envelope = member.envelope();
        member.refused(
            member.seal(envelope.charter.clone(), None).encode(),
            "unauthorized",
            "the charter does not allow",
        );

        let output = json!({"approved_by": ["dev"], "input": {}});
        let record = json!({"step": "go", "errand": control, "outcome": "ok", "output": output, "started": member.now, "ended": member.now, "attempts": 0});
        let elsewhere = Decision {
            run: Digest::of(b"").into(),
            point: Digest::of(b""),
            approve: true,
            input: Object::new(),
            reason: None,
            at: member.now,
        };
        let signatures = [member.operator.sign(&elsewhere)];
        let entry = json!({"previous": envelope.launch.digest(), "record": record, "state": Digest::of(b"{}"), "next": ["a"], "signatures": signatures});
        envelope.trail.push(member.me.signer.sign(&serde_json::from_value::<Entry>(entry).unwrap()));
        member.refused(envelope.encode(), "unauthorized", why);
    }
    member.assert_ran(0);
}

#[test]
fn a_repeated_delivery_is_acknowledged_again_and_a_replay_is_refused() {
    let mut member = Member::new();
    let envelope = member.envelope();
    assert_eq!([1, 2].map(|_| member.send(envelope.encode()).0), [200, 200]);
    member.assert_ran(1);
    member.fleet.kill("a");
    member.fleet.start("a");
    assert_eq!(member.send(envelope.encode()).0, 200);

    member.now = clock::now();
    member.refused(member.seal(envelope.charter, None).encode(), "replayed", "has had this step");
    member.assert_ran(1);
}

#[test]
fn clocks_may_differ_a_little_and_an_expired_run_is_refused() {
    let mut member = Member::new();
    member.now = clock::now() + Span::seconds(2);
    assert_eq!(member.send(member.envelope().encode()).0, 200);
    member.now = clock::now() + Span::days(1);
    member.refused(member.envelope().encode(), "clock", &format!("said {} and that of this host says", member.now));

    member.fleet.write("worklet.toml", &format!("name = \"w\"\nexpires = \"1s\"\n{}", note("go", "a")));
    member.now = clock::now() - Span::seconds(5);
    member.refused(member.envelope().encode(), "expired", "the run expired at");
    member.assert_ran(1);
}

#[test]
fn a_template_is_launched_only_within_its_parameters_and_its_budget() {
    let mut member = Member::new();
    let rule = "[[rule]]\nid = \"r\"\nfrom = \"events\"\nbudget = \"2/1h\"\ndispatch = \".\"\nparams = { n = \"${ event.data }\" }";
    let template = |member: &Member, on: &str| {
        let file = member.fleet.write("gauge.toml", &format!("name = \"g\"\non = \"{on}\"\n{rule}"));
        let signed = GaugeFiles::load(&file, Own::Skip).unwrap().sign(&member.operator).unwrap();
        member.me.trust.open::<Deployment>(&signed).unwrap().0.templates.pop_first().unwrap().1
    };
    let (mine, anothers) = (template(&member, "m"), template(&member, "a"));
    member.now = clock::now();
    let launch = |template: &Signed, params: Value| {
        let event = Event::new(
            "t",
            "s".into(),
            rand::random::<u64>().to_string(),
            member.now,
            "m".parse().unwrap(),
            Value::Null,
        );
        member
            .seal(
                template.clone(),
                Some(Cause {
                    key: "k".into(),
                    event,
                    events: Vec::new(),
                    params: serde_json::from_value(params).unwrap(),
                }),
            )
            .encode()
    };
    member.refused(launch(&anothers, json!({"n": 1})), "unauthorized", "does not let m launch it");
    member.refused(launch(&mine, json!({"n": 6})), "unauthorized", "above the maximum");
    assert_eq!([1, 2].map(|n| member.send(launch(&mine, json!({"n": n}))).0), [200, 200]);
    member.refused(launch(&mine, json!({"n": 3})), "budget", "its budget of 2/1h");
    member.assert_ran(2);
}

#[test]
fn a_stranger_cannot_connect_and_each_member_has_only_its_own_routes() {
    let member = Member::new();
    let other = TestFleet::empty();
    other.fleet.authority().unwrap();
    // It trusts this fleet, so that it is the host which ends the handshake.
    let stranger = Credentials { trust: member.me.trust.clone(), ..Credentials::load(&other.fleet.home()).unwrap() };
    assert!(matches!(member.request(&stranger, Method::GET, "/v1/hosts", Vec::new()), Err(LinkError::NotSent(_))));
    wait_for("the refusal to be logged", || member.fleet.log("a").contains("no valid certificate of this fleet"));

    let operator = Credentials::load(&member.fleet.fleet.home()).unwrap();
    assert_eq!(member.request(&member.me, Method::POST, "/v1/invitations", Vec::new()).unwrap().0, 403);
    assert_eq!(
        member.request(&operator, Method::POST, "/peer/v1/envelopes", member.envelope().encode()).unwrap().0,
        403
    );

    let (status, problem) = member
        .request(&operator, Method::PUT, &format!("/v1/modules/{}", Digest::of(b"right")), b"wrong".into())
        .unwrap();
    assert_eq!((status, &problem["reason"]), (422, &json!("module")));
    member.assert_ran(0);
}

#[test]
fn an_origin_cannot_choose_the_hosts_of_a_step_that_does_not_bind_early() {
    let member = Member::new();
    let mut envelope = member.envelope();
    let mut launch: Launch = serde_json::from_slice(&envelope.launch.body).unwrap();
    launch.bound.insert("go".into(), launch.next.clone());
    envelope.launch = member.me.signer.sign(&launch);
    has(&member.send(envelope.encode()).1["error"], "does not bind early");
}

#[test]
fn a_step_that_the_program_did_not_ask_for_is_refused_by_its_host_and_by_verify() {
    let Some(program) = crate::programs::routes() else { return };
    let mut fleet = TestFleet::of(&["m", "a"], "");
    // Host a gets the module, and is then away while m sets out with the first step of another run.
    fleet.wvm(&["run", &program, "-ptake=stop"]).code(1);
    fleet.kill("a");
    let id = fleet.wvm(&["run", &program, "-ptake=relay", "--via=m", "--detach", "--json"]).code(0).json()["id"].take();
    let report = fleet.await_status(id.as_str().unwrap(), "waiting");
    fleet.kill("m");
    fleet.start("a");
    let member = Member::of(fleet);
    let receipt: Blob = serde_json::from_value(report["receipt"].clone()).unwrap();
    let envelope = Envelope::decode(&receipt).unwrap();

    let other_arguments = member.forge(&envelope, |entry| entry.record.output["visit"]["with"] = json!("forged"));
    let other_junction = member.forge(&envelope, |entry| entry.record.output["visit"]["step"] = json!("echo"));
    let no_undo = member.forge(&envelope, |entry| entry.record.output["visit"]["undo"] = Value::Null);
    let undeclared = member.forge(&envelope, |entry| entry.record.output["visit"]["step"] = json!("wipe"));
    for (forged, why) in [
        (&other_arguments, "m forged a step"),
        (&other_junction, "m forged a step"),
        (&no_undo, "m forged a step"),
        (&undeclared, "no junction or child `wipe`"),
    ] {
        let (status, answer) = member.send(forged.encode());
        assert_eq!(status, 422, "{answer}");
        has(&answer["error"], why);
    }
    assert_eq!(member.fleet.read("a/data/log"), "before ");

    let verify = |envelope: &Envelope, args: &[&str]| {
        let mut report = report.clone();
        report["receipt"] = json!(Blob::from(envelope.encode()));
        member.fleet.write("report.json", &report.to_string());
        member.fleet.wvm(&[&["verify", "report.json"], args].concat())
    };
    verify(&other_arguments, &["--module", &program]).code(1).says("m forged a step");
    verify(&envelope, &[]).code(1).says("--module");
    verify(&envelope, &["--module", &program]).code(0).says("a replay of the program asks for the same steps");

    assert_eq!(member.send(envelope.encode()).0, 200);
    wait_for("the true step", || member.fleet.read("a/data/log").contains("run.id"));
}
