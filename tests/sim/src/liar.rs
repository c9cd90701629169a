//! A host that alters its own last entry of a trail, signs that, and offers it around. It is tried on the side, so the
//! true run goes on. Whatever is accepted must stay within the charter, and nothing may panic.

use rand::seq::IndexedRandom as _;
use serde_json::{Value, json};
use wvm_worklet::{
    Entry, Run, World as _,
    custody::{Custody, Input, Next},
    wire::Parcel,
};

use crate::{junction::Attempt, sim::Sim};

impl Sim {
    pub fn lie(&self, liar: usize, run: &Run) {
        let (mut envelope, signer) = (run.envelope().clone(), &self.cast.hosts[liar]);
        let lies = self.weather.lock().lies;
        let Some(last) = envelope.trail.pop().filter(|_| self.chance(lies)) else { return };
        let mut entry: Value = serde_json::from_slice(&last.body).expect("an entry is JSON");
        let victim = self.any_host();
        let [Some(liars_node), Some(victims_node)] = [liar, victim].map(|host| self.fleet.node(self.name(host))) else {
            return;
        };
        let lies = [
            ("outcome", json!(["ok", "skipped", "failed", "undone", "interrupted", "lost"])),
            ("output", json!([null, 0, 3, 99, -1, {"epoch": i64::MAX}, {"host": self.name(victim), "moves": 1}])),
            (
                "errand",
                json!([
                    null,
                    "lock",
                    "guard",
                    "approval",
                    "branch",
                    "join",
                    "survey",
                    "reroute",
                    "revocation",
                    "resolution",
                    "takeover",
                    "restart",
                    "verdict"
                ]),
            ),
            ("resident", json!([null, "left", "woken", "moved", "ended"])),
            ("halt", json!([null, "cancelled", "full"])),
            ("host", json!([null, self.name(victim), self.name(liar)])),
            ("step", json!(["s0", "s1", "s2", "spare"])),
            ("undo", json!([true, false])),
            ("lost", json!([true])),
            ("attempts", json!([0, u32::MAX])),
            ("children", json!([[], [run.id]])),
            (
                "edits",
                json!([[{"remove": "s1"}], [{"insert": "spare", "on": self.name(victim)}], [{"replace": "s1", "with": "s0"}]]),
            ),
        ];
        for _ in 0..self.roll(1..=2) {
            let (key, values) = &lies[self.roll(0..lies.len())];
            let value = values.as_array().and_then(|values| values.choose(&mut *self.dice.lock()));
            entry["record"][key] = value.cloned().unwrap_or_default();
        }
        if self.chance(0.6) {
            entry["next"] = json!([self.name(victim)]);
        }
        envelope.trail.push(signer.sign(&serde_json::from_value::<Entry>(entry).expect("it is still an entry")));
        if let Ok(opened) = self.cast.verifier.open_envelope(envelope.clone()) {
            let custody = Custody::take(opened, &liars_node.runs().world());
            custody.run().report(custody.situation());
        }
        let world = victims_node.runs().world();
        let Ok(run) = self.cast.verifier.admit(Parcel::Whole(envelope), self.name(liar), &world) else {
            return self.count("forgeries refused");
        };
        self.count("lies that stayed within the charter");
        let mut custody = Custody::take(run, &world);
        if let Next::Run(job) = custody.handle(Input::Wake, &world).next {
            let attempt = Attempt::of(&custody, &job.0);
            self.ledger.lock().check_authority(&self.cast.hosts[victim].identity, &attempt, world.now());
        }
    }
}
