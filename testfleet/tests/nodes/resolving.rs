//! Operators resolve one run through two hosts at nearly the same moment.

use std::time::Duration;

use wvm_protocol::{RunQuery, routes};
use wvm_types::Span;
use wvm_worklet::Resolution;

use crate::{
    handover::{custodies, launch},
    rig::{name, until, with_fleet},
};

#[test]
fn of_two_resolutions_at_once_exactly_one_is_taken() {
    for (first, second) in [("c", "d"), ("d", "c"), ("c", "c")] {
        for lead in [0, 1, 2, 3, 5, 8, 13, 50] {
            with_fleet(&["a", "b", "c", "d"], async |rig| {
                let id = launch(rig).await;
                until(|| custodies(rig, "b") == 1 && custodies(rig, "a") == 0).await;
                rig.crash("b");
                let receipt = rig.call("a", routes::RUN.at(id).query(&RunQuery::default())).await.receipt.unwrap();
                let point = rig.node("a").runs().verifier().open(&receipt).unwrap().point();

                let signed = rig.fleet.now();
                let resolve = async |host: &str, delay: u64, at| {
                    let resolution = Resolution { force: false, run: id, point, host: name(host), retry: true, at };
                    let request = routes::RESOLVE.json(&rig.operator.sign(&resolution));
                    tokio::time::sleep(Duration::from_millis(delay)).await;
                    rig.fleet.call(&rig.operator.identity, &name(host), request).await.is_ok()
                };
                let taken = tokio::join!(resolve(first, 0, signed), resolve(second, lead, signed + Span::seconds(1)));
                assert_ne!(taken.0, taken.1, "through {first}, and {lead}ms later through {second}");
            });
        }
    }
}
